"""Whether XLRC, and LoRA on a large decoder, fit the cards that we promise, on windows of the full length."""

import shutil
from pathlib import Path
from typing import Any

import torch

from mrc_ds.chain.recipe import DEFAULT_RECIPE, load_recipe
from mrc_ds.data.windows.tokens import tokenizer_of
from mrc_ds.proving.checks import NO_GPU
from mrc_ds.proving.large import write_encoder
from mrc_ds.proving.report import Row
from mrc_ds.proving.workloads import GPU, Options, Shape, random_encoder
from mrc_ds.settings.groups import DATA_FILES, Settings
from mrc_ds.system import memory
from mrc_ds.system.cache import shipped
from mrc_ds.system.files import read_journal, write_json
from mrc_ds.training.fit import fit
from mrc_ds.training.speedups.verdicts import as_for_a_long_job

STEPS = 12  # the first few are skipped while fp16's loss scale settles, and Adam's state comes with the first applied
CHAIN_BYTES = 14.5e9  # a T4 of "16 GB" has 15.6e9 bytes, and CUDA's context and NCCL take a part of them
LORA_BYTES = 22.5e9  # likewise, an L4 of "24 GB" has 23.6e9
QWEN_7B = Shape(28, 3584, 28, batch=4, family="llama", words=152064, inner_width=18944, key_heads=4)


def train_on_full_windows(settings: dict[str, Any], languages: list[str], shape: str, options: Options) -> dict:
    return _train(settings, languages, random_encoder(shape, options), options)


def _train(settings: dict[str, Any], languages: list[str], model: Path, options: Options) -> dict:
    """The run's last line in `log.jsonl`. Each question has its own translations, and none of them is dropped."""
    files = {language: str(options.scratch / f"{language}.json") for language in ("zh", *languages)}
    for language, file in files.items():
        row = {"context": "这是一段很长的文章，" * 60, "answer": "文章"}
        write_json(Path(file), [{"id": n, "question": f"{language}第{n}个问题？", **row} for n in range(48)])
    places = {"model_name_or_path": str(model), "output_dir": str(options.scratch / "run")}
    data = {"train_file": files.pop("zh"), "train_translations": files, "answer_windows_only": True}
    values: dict[str, Any] = settings | places | data | {"max_steps": STEPS, "source_dropout": 0}
    fit(Settings(**values))
    return read_journal(options.scratch / "run/log.jsonl")[-1]


def xlrc_rows(options: Options) -> list[Row]:
    name = "XLRC with two translations at length 512 fits in 11 GB"
    if not GPU:
        return [Row(name, "skip", detail=NO_GPU)]
    settings = {"head": "xlrc", "batch_size": 12, "gradient_checkpointing": True}
    last = train_on_full_windows(settings, ["en", "ja"], "multilingual", options)
    return [_held_to(11e9, name, last)]


def last_stage(options: Options, name: str = DEFAULT_RECIPE) -> tuple[dict[str, Any], list[str]]:
    """The settings of a shipped chain's last stage, less its files, and its source languages."""
    recipe = str(shipped("recipes") / f"{name}.yaml")  # by name, a user's copy would be found first
    stage = load_recipe(recipe, str(options.scratch / "chain"), {}).stages[-1].settings
    settings = {name: value for name, value in stage.values().items() if name not in DATA_FILES}
    return settings, list(stage.train_translations)


def chain_rows(options: Options) -> list[Row]:
    """Torch is held to the memory of such a card, so that what its allocator wastes counts too."""
    settings, languages = last_stage(options)
    windows = settings["per_device_train_batch_size"] or settings["batch_size"]
    passes = f"{windows} windows of {settings['max_seq_length']} with {len(languages)} translations"
    name = f"the default chain, in passes of {passes}, fits a 16 GB card"
    if not GPU or (card := torch.cuda.get_device_properties(0).total_memory) < CHAIN_BYTES:
        return [Row(name, "skip", detail="needs a card of 16 GB")]
    torch.cuda.set_per_process_memory_fraction(CHAIN_BYTES / card)
    with as_for_a_long_job():
        last = train_on_full_windows(settings, languages, "multilingual", options)
    return [_held_to(CHAIN_BYTES, name, last)]


def train_large_decoder(shape: Shape, options: Options) -> dict:
    """With the settings of the recipe `lora_7b`, through to the merged model and its scores."""
    model, config = options.scratch / "decoder", shape.config(tokenizer_of(options.model))
    write_encoder(model, config, options.model, torch.bfloat16)
    settings = last_stage(options, "lora_7b")[0]
    settings |= {
        "batch_size": 2 * settings["per_device_train_batch_size"],
        "validation_file": str(options.scratch / "zh.json"),
    }
    return _train(settings, [], model, options)


def lora_rows(options: Options) -> list[Row]:
    name = "LoRA with ESP on 7 billion parameters fits a 24 GB card"
    if not GPU or (card := torch.cuda.get_device_properties(0).total_memory) < LORA_BYTES:
        return [Row(name, "skip", detail="needs a card of 24 GB")]
    begun = (options.scratch / "run").exists()  # and has taken its share of the disk
    if memory.host_limit() < 30e9 or not (begun or shutil.disk_usage(options.scratch).free > 80e9):
        return [Row(name, "skip", detail="needs 32 GB of host memory, and 80 GB of disk")]
    torch.cuda.set_per_process_memory_fraction(LORA_BYTES / card)
    return [_held_to(LORA_BYTES, name, train_large_decoder(QWEN_7B, options))]


def _held_to(limit: float, name: str, last: dict[str, Any]) -> Row:
    peak, applied = last["memory_gib"] * 2**30, last["step"] - last["skipped_steps"]
    detail = f"{peak / 1e9:.1f} GB, {applied} steps applied"
    return Row(name, "pass" if applied and peak < limit else "fail", detail=detail)
