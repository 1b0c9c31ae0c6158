"""Whether XLRC fits the cards that we promise, on windows that are all as long as they can be."""

from pathlib import Path
from typing import Any

import torch

from mrc_ds.chain.recipe import DEFAULT_RECIPE, load_recipe
from mrc_ds.proving.checks import NO_GPU
from mrc_ds.proving.report import Row
from mrc_ds.proving.workloads import GPU, Options, random_encoder
from mrc_ds.settings.groups import DATA_FILES, Settings
from mrc_ds.system.cache import shipped
from mrc_ds.system.files import read_journal, write_json
from mrc_ds.training.fit import fit
from mrc_ds.training.speedups.verdicts import as_for_a_long_job

STEPS = 12  # the first few are skipped while fp16's loss scale settles, and Adam's state comes with the first applied
CHAIN_BYTES = 14.5e9  # a T4 of "16 GB" has 15.6e9 bytes, and CUDA's context and NCCL take a part of them


def train_on_full_windows(settings: dict[str, Any], languages: list[str], shape: str, options: Options) -> dict:
    """The run's last line in `log.jsonl`. Each question has its own translations, and none of them is dropped."""
    files = {language: str(options.scratch / f"{language}.json") for language in ("zh", *languages)}
    for language, file in files.items():
        row = {"context": "这是一段很长的文章，" * 60, "answer": "文章"}
        write_json(Path(file), [{"id": n, "question": f"{language}第{n}个问题？", **row} for n in range(48)])
    places = {"model_name_or_path": str(random_encoder(shape, options)), "output_dir": str(options.scratch / "run")}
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


def last_stage(options: Options) -> tuple[dict[str, Any], list[str]]:
    """The settings of the default chain's last stage, less its files, and its source languages."""
    recipe = str(shipped("recipes") / f"{DEFAULT_RECIPE}.yaml")  # by name, a user's copy would be found first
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


def _held_to(limit: float, name: str, last: dict[str, Any]) -> Row:
    peak, applied = last["memory_gib"] * 2**30, last["step"] - last["skipped_steps"]
    detail = f"{peak / 1e9:.1f} GB, {applied} steps applied"
    return Row(name, "pass" if applied and peak < limit else "fail", detail=detail)
