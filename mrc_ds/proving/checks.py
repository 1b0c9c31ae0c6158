"""Whether each fast path is right on this device: operators alone, then a model's gradients, then whole runs."""

import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mrc_ds.data.examples import Translation
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.tokens import TextTokenizer, tokenizer_of
from mrc_ds.data.windows.windower import Windower
from mrc_ds.modeling.builder import DTYPES
from mrc_ds.ops import attention, checks, pooling
from mrc_ds.proving.report import Row
from mrc_ds.proving.workloads import GPU, SHAPES, Options, random_encoder
from mrc_ds.settings.groups import Settings
from mrc_ds.system import devices, ranks
from mrc_ds.system.cache import sample_folder
from mrc_ds.system.errors import Interrupted, first_line
from mrc_ds.system.files import read_journal, write_json
from mrc_ds.training.fit import fit
from mrc_ds.training.objective import windows_to_train
from mrc_ds.training.plan import resolve, spec_for
from mrc_ds.training.speedups.fast_paths import NAMES, FastPath
from mrc_ds.training.speedups.trial import Limits, Trial, run_trial
from mrc_ds.training.techniques.lookup import techniques_for
from mrc_ds.training.zero.config import config_path

NO_GPU = "needs a GPU"
_SAMPLE_TRANSLATIONS = {language: str(sample_folder() / f"train.{language}.json") for language in ("en", "ja")}
FLAGSHIP = {"head": "esp+xlrc", "xlrc_carry": True, "train_translations": _SAMPLE_TRANSLATIONS}
# What each run changes, from the flags that do not bear on its result.
RUNS: dict[str, dict[str, Any]] = {
    "no flags": {},
    "graphs": {"cuda_graphs": True},
    "graphs, ZeRO-2, three passes": {"cuda_graphs": True, "deepspeed": "zero2", "per_device_train_batch_size": 3},
    "ZeRO-3, checkpointing": {"deepspeed": "zero3", "gradient_checkpointing": True},
    **({"--speedups on": {"speedups": "on"}} if GPU else {}),
}


def _row(name: str, work: Callable[[], str | None]) -> Row:
    try:
        return Row(name, "pass", detail=work() or "")
    except Interrupted:
        raise
    except Exception as error:  # whatever goes wrong is the finding
        logging.getLogger(__name__).exception(name)
        return Row(name, "fail", detail=f"{type(error).__name__}: {first_line(error)}")


def _precisions() -> dict[str, torch.dtype]:
    return {name: dtype for name, dtype in DTYPES.items() if name != "bf16" or devices.has_bf16(ranks.device())}


def attention_rows(_: Options) -> list[Row]:
    if not GPU:
        return [Row("fused attention", "skip", detail=NO_GPU)]
    device = ranks.device()

    def equal(dtype: torch.dtype, cases: Iterable[tuple[int, int, int | None]], causal: bool = False) -> str:
        for heads, width, reach in cases:
            if reason := attention.why_not_fused(device, dtype, width):
                raise AssertionError(reason)
            for longest in (None, checks.LONGEST_IN_A_BUCKET):
                checks.attention_equals_twin(device, dtype, heads, width, reach, longest, causal)
        return f"{attention.kernel_for(device, dtype, 64)} for an encoder's heads"

    rows = []
    for name, dtype in _precisions().items():
        for label, local in (("fused attention", False), ("local attention", True)):
            cases = [case for case in checks.ATTENTION_CASES if (case[2] is not None) == local]
            rows.append(_row(f"{label}, {name}", partial(equal, dtype, cases)))
        rows.append(_row(f"causal attention, {name}", partial(equal, dtype, checks.CAUSAL_CASES, causal=True)))
        rows.append(_row(f"attention dropout, {name}", partial(checks.attention_dropout, device, dtype)))
    return rows


def pooling_rows(_: Options) -> list[Row]:
    if not GPU:
        return [Row("pooling kernels", "skip", detail=NO_GPU)]
    device = ranks.device()
    if reason := pooling.why_no_kernels(device):
        return [Row("pooling kernels", "fail", detail=reason)]

    def equal(dtype: torch.dtype) -> None:
        for width, shift in checks.POOLING_CASES:
            checks.pooling_equals_twin(device, dtype, width, shift)

    return [
        *(_row(f"pooling kernels, {name}", partial(equal, dtype)) for name, dtype in DTYPES.items()),
        _row("pooling kernels in a graph", partial(checks.pooling_replays, device)),
        _row("pooling kernels past 2³¹ elements", partial(checks.pooling_past_32_bits, device)),
    ]


def trial_rows(shape: str, head: str, options: Options, **changes: Any) -> list[Row]:
    """The trial of `--speedups auto`, with time to finish. In XLRC a text stands in for its own translation."""
    folder = options.model if shape == "base" else random_encoder(shape, options)  # trained weights tell more
    translated = {"train_translations": {"en": str(options.train)}, "xlrc_carry": True} if "xlrc" in head else {}
    places = {"model_name_or_path": folder, "train_file": options.train, "output_dir": options.scratch}
    if SHAPES[shape].key_heads and GPU and "bf16" in _precisions():
        changes["precision"] = "bf16"  # as for a real decoder, which is stored so
    settings = resolve(Settings(head=head, **places, **translated, **changes))  # type: ignore[arg-type]
    spec, techniques = spec_for(settings, None), tuple(techniques_for(settings))
    examples = read_files([options.train], Use.TRAIN).examples[:2000]
    for number, example in enumerate(examples if translated else []):
        own = {"en": Translation(example.question, example.context)}
        examples[number] = replace(example, translations=own, translation_references={"en": example.references or ()})
    windows = list(Windower(TextTokenizer.of(tokenizer_of(folder)), spec.windows).cut(examples))
    per_pass = SHAPES[shape].batch // (3 if translated else 1)
    draws = np.random.default_rng(0).integers(len(windows), size=(64, per_pass))
    paths: tuple[FastPath, ...] = tuple(NAMES) if GPU else ("compile",)
    trial = Trial(
        model_folder=folder,
        trust_remote_code=False,
        spec=spec,
        packed=True,
        dropout=None,
        checkpointing=False,
        sharded=False,
        ranks_sharing_state=1,
        device=ranks.device(),
        sample=[windows_to_train(techniques, [windows[n] for n in row]) for row in draws],
        most_tokens=max(window.tokens for window in windows),
        paths=paths,
        techniques=techniques,
    )
    results: dict[str, Any] = {"passed": "pass", "slow": "pass", "too large": "skip"}
    return [
        Row(
            f"{NAMES[found.path]}, {shape} {head}{' with LoRA' * ('lora_rank' in changes)}",
            results.get(found.outcome, "fail"),
            found.gain,
            f"{1e3 * found.after:.1f} ms a pass, {found.setup:.0f} s to set up"
            if found.after
            else f"{found.outcome} {found.detail}",
        )
        for found in run_trial(trial, Limits(380, {"attention": 60, "kernels": 60, "graphs": 90}))
    ]


def _short_run(shape: str, options: Options, name: str, **changes: Any) -> dict[str, Any]:
    """Eight steps on the bundled sample. Its loss scale starts low, so that no step is skipped."""
    zero = json.loads(config_path(changes.pop("deepspeed", "zero1")).read_text())
    zero["fp16"]["initial_scale_power"] = 8
    write_json(options.scratch / f"{name}.json", zero)
    return {
        "model_name_or_path": str(random_encoder(shape, options)),
        "train_file": str(sample_folder() / "train.zh.json"),
        "output_dir": str(options.scratch / name),
        "cache_dir": str(options.scratch / "windows"),
        "deepspeed": str(options.scratch / f"{name}.json"),
        "max_seq_length": 48,
        "doc_stride": 8,
        "batch_size": 7,
        "max_steps": 8,
        "logging_steps": 1,
        "learning_rate": 3e-3,
        "dropout": 0,
        **changes,
    }


def _fit_as_asked(settings: dict[str, Any]) -> None:
    """A run that falls back from a fast path says so in a warning."""
    ours, warnings = logging.getLogger("mrc_ds"), BufferingHandler(10**6)
    warnings.setLevel(logging.WARNING)
    ours.addHandler(warnings)
    try:
        fit(Settings(**settings))
    finally:
        ours.removeHandler(warnings)
    for message in (record.getMessage() for record in warnings.buffer):
        if " off, as " in message or " cannot be used " in message:
            raise AssertionError(message)


def _follows(train: Callable[[dict[str, Any]], None], settings: dict[str, Any], exact: dict[str, Any]) -> str:
    fit(Settings(**exact))  # at once, if it has finished
    train(settings)
    logs = [read_journal(Path(own["output_dir"], "log.jsonl")) for own in (settings, exact)]
    losses, norms = (np.array([[row[key] for row in log] for log in logs], float) for key in ("loss", "grad_norm"))
    loss, norm = abs(losses[0] - losses[1]).max(), abs(norms[0] / norms[1] - 1).max()
    found = f"the loss is within {loss:.1g} of fp32's, and the gradient's norm within {norm:.1%}"
    if not (loss < 0.03 and norm < 0.05):
        raise AssertionError(f"only this: {found}")
    return found


def _exact(shape: str, options: Options, model: dict[str, Any]) -> dict[str, Any]:
    """The transformers model in fp32, with no fast path. With LoRA it is ours, as theirs would draw other adapters."""
    plain = {"precision": "fp32", "packed_encoder": "lora_rank" in model, "speedups": "off"}
    return _short_run(shape, options, "exact", **model | plain)


def run_rows(label: str, shape: str, model: dict[str, Any], options: Options) -> list[Row]:
    if model.get("precision", "fp32") not in _precisions():
        return [Row(f"{label} runs", "skip", detail=f"this card has no {model['precision']}")]
    exact, rows = _exact(shape, options, model), []
    for number, (name, changes) in enumerate(RUNS.items()):
        if "cuda_graphs" in changes and not GPU:
            rows.append(Row(f"{label} run, {name}", "skip", detail=NO_GPU))
        else:
            settings = _short_run(shape, options, f"run-{number}", **model, **changes)
            rows.append(_row(f"{label} run, {name}", partial(_follows, _fit_as_asked, settings, exact)))
    return rows


def _start_two_ranks(module: str, *words: str, **options: Any) -> list[subprocess.Popen[str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    command = [sys.executable, "-P", "-m", module, *words]
    return [subprocess.Popen(command, env=env | {"RANK": n, "LOCAL_RANK": n}, text=True, **options) for n in "01"]


def _on_two_ranks(settings: dict[str, Any]) -> None:
    config = Path(f"{settings['output_dir']}.yaml")
    write_json(config, settings)  # JSON is YAML too
    statuses = [rank.wait() for rank in _start_two_ranks("mrc_ds.train", f"--config={config}", "--ddp_timeout=120")]
    if any(statuses):
        raise AssertionError(f"the ranks ended with the statuses {statuses}")


def _outlast_a_silent_rank() -> str:
    waiting, silent = _start_two_ranks("mrc_ds.proving.silent_rank", stderr=subprocess.PIPE)
    with silent:
        try:
            said = waiting.communicate()[1]
        finally:
            silent.kill()
    print(said, file=sys.stderr)
    if waiting.returncode != 1 or "Run the same command" not in said:
        raise AssertionError(f"the other rank ended with the status {waiting.returncode}, or without our advice")
    return next(line for line in said.splitlines() if line.startswith("error: "))[:120]


def silent_rank_rows(_: Options) -> list[Row]:
    name = "a silent rank ends the job with advice"
    if GPU and torch.cuda.device_count() < 2:
        return [Row(name, "skip", detail="needs two GPUs")]
    return [_row(name, _outlast_a_silent_rank)]


def two_rank_rows(options: Options) -> list[Row]:
    if GPU and torch.cuda.device_count() < 2:
        return [Row("two ranks", "skip", detail="needs two GPUs")]
    changes = {"deepspeed": "zero2", "per_device_train_batch_size": 2, "cuda_graphs": GPU}
    settings, exact = _short_run("tiny", options, "two", **FLAGSHIP, **changes), _exact("tiny", options, FLAGSHIP)
    return [_row(f"two ranks, ZeRO-2{', graphs' * GPU}", partial(_follows, _on_two_ranks, settings, exact))]


def accuracy_rows(options: Options) -> list[Row]:
    name = "ESP on CMRC dev, with no flags: EM 69.5 and F1 87.0"
    if not GPU:
        return [Row(name, "skip", detail=NO_GPU)]
    files = {"model_name_or_path": options.model, "train_file": options.train, "validation_file": options.dev}
    scores = fit(Settings(head="esp", output_dir=str(options.scratch / "run"), **files))  # type: ignore[arg-type]
    reached = scores["exact_match"] >= 69.5 and scores["f1"] >= 87.0
    return [Row(name, "pass" if reached else "fail", detail=f"EM {scores['exact_match']:.1f}, F1 {scores['f1']:.1f}")]
