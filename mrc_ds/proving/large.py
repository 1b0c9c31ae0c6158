"""ZeRO-3 with offload and gradient checkpointing on an encoder of XLM-R XL's shape. On a CPU, a narrow one."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer, XLMRobertaXLConfig

from mrc_ds.proving.report import Row
from mrc_ds.proving.workloads import GPU, Options
from mrc_ds.runs.tables import table
from mrc_ds.settings.groups import Settings
from mrc_ds.system import memory
from mrc_ds.system.files import read_journal, written_aside
from mrc_ds.training.fit import fit


def write_encoder(folder: Path, config: Any, tokenizer: Path, dtype: torch.dtype) -> int:
    """Random weights, one tensor at a time, unless they are there already. Returns their number."""
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModel.from_config(config).named_parameters()}

    @lru_cache(16)  # drawing billions of numbers would take minutes, so the layers are all alike
    def drawn(shape: torch.Size, is_norm: bool) -> torch.Tensor:
        return torch.randn(shape).mul_(0.02).add_(is_norm).to(dtype)

    if not folder.exists():
        config.dtype = dtype
        with written_aside(folder) as aside:
            config.save_pretrained(aside)
            AutoTokenizer.from_pretrained(tokenizer).save_pretrained(aside)
            for number, (name, shape) in enumerate(shapes.items()):
                weight = drawn(shape, len(shape) == 1 and name.endswith("weight"))
                save_file({name: weight}, aside / f"model-{number:05}.safetensors")
    return sum(shape.numel() for shape in shapes.values())


def run(options: Options) -> tuple[str, Any]:
    width, layers = (2560, 36) if GPU else (64, 4)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = XLMRobertaXLConfig(vocab_size=250880, num_attention_heads=32 if GPU else 2, **sizes)
    parameters = write_encoder(options.scratch / "xl", config, options.model, torch.float16)
    output = options.scratch / "xl-run"
    settings: dict[str, Any] = {"train_file": options.train, "max_train_samples": 200, "deepspeed": "zero3_offload"}
    settings |= {"batch_size": 8, "max_steps": 12 if GPU else 3, "logging_steps": 1, "gradient_checkpointing": True}
    fit(Settings(model_name_or_path=str(options.scratch / "xl"), output_dir=str(output), head="esp", **settings))
    last = read_journal(output / "log.jsonl")[-1]
    found = {"parameters": parameters, "applied_steps": last["step"] - last["skipped_steps"]}
    found |= {key: round(last[key], 2) for key in ("tokens_per_second", "memory_gib")}
    return table(list(found), [list(found.values())]), found


def rows(options: Options) -> list[Row]:
    name, host = "ZeRO-3 with offload trains XLM-R XL's shape", memory.host_limit()
    if not GPU or torch.cuda.get_device_properties(0).total_memory < 20 * 2**30 or host < 100e9:
        needs = f"needs a card of 24 GB, and 100 GB of host memory, of which this job may use {host / 1e9:.0f}"
        return [Row(name, "skip", detail=needs)]
    found = run(options)[1]
    detail = f"{found['parameters'] / 1e9:.1f} billion parameters, {found['applied_steps']} steps applied"
    return [Row(name, "pass" if found["applied_steps"] else "fail", detail=f"{detail}, {found['memory_gib']} GiB")]
