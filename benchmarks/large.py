"""ZeRO-3 with offload and gradient checkpointing on an encoder of XLM-R XL's shape. On a CPU, a narrow one."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer, XLMRobertaXLConfig

from benchmarks.common import GPU, Options
from mrc_ds import Settings, fit
from mrc_ds.runs.tables import table
from mrc_ds.system.files import read_journal


def write_encoder(folder: Path) -> int:
    """Random weights, one tensor at a time. Returns their number."""
    width, layers = (2560, 36) if GPU else (64, 4)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = XLMRobertaXLConfig(vocab_size=250880, num_attention_heads=32 if GPU else 2, **sizes)
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base").save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModel.from_config(config).named_parameters()}
    for number, (name, shape) in enumerate(shapes.items()):
        weight = 0.02 * torch.randn(shape) + (len(shape) == 1 and name.endswith("weight"))
        save_file({name: weight.half()}, folder / f"model-{number:05}.safetensors")
    return sum(shape.numel() for shape in shapes.values())


def run(options: Options) -> tuple[str, Any]:
    parameters, output = write_encoder(options.scratch / "xl"), options.scratch / "xl-run"
    settings: dict[str, Any] = {"train_file": options.train, "max_train_samples": 200, "deepspeed": "zero3_offload"}
    settings |= {"batch_size": 8, "max_steps": 12 if GPU else 3, "logging_steps": 1, "gradient_checkpointing": True}
    fit(Settings(model_name_or_path=str(options.scratch / "xl"), output_dir=str(output), head="esp", **settings))
    last = read_journal(output / "log.jsonl")[-1]
    found = {"parameters": parameters, "applied_steps": last["step"] - last["skipped_steps"]}
    found |= {key: round(last[key], 2) for key in ("tokens_per_second", "memory_gib")}
    return table(list(found), [list(found.values())]), found
