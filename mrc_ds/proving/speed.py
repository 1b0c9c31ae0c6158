"""Training and prediction: us and both peers, on the same CMRC windows, batches, dropout and precision."""

import logging
import statistics
import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mrc_ds.data.order import TrainingOrder
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.tokens import TextTokenizer, tokenizer_of
from mrc_ds.data.windows.windower import Windower
from mrc_ds.proving.report import Row
from mrc_ds.proving.workloads import GPU, SHAPES, Options, in_child, random_encoder, spread
from mrc_ds.runs.tables import table
from mrc_ds.settings.groups import WindowSettings

log = logging.getLogger("mrc_ds")

PEERS = {
    "peer": {"deepspeed": False, "compile": False},
    "peer-compiled": {"deepspeed": False, "compile": True},
    "peer-deepspeed": {"deepspeed": True, "compile": False},
}
HEADS = ("span", "esp", "xlrc", "esp+xlrc")
OURS: dict[str, dict[str, Any]] = {
    **{head: {"head": head} for head in HEADS},
    "xlrc-carry": {"head": "xlrc", "xlrc_carry": True},
    "span-padded": {"head": "span", "packed_encoder": False},
    "esp-plain": {"head": "esp", "speedups": "off"},
    "esp-eager": {"head": "esp", "speedups": "on", "torch_compile": False, "cuda_graphs": False},
    "esp-compiled": {"head": "esp", "speedups": "on", "cuda_graphs": False},
    "esp-graphs": {"head": "esp", "speedups": "on", "torch_compile": False},
    "esp-compiled-graphs": {"head": "esp", "speedups": "on"},
}
STEPS_IN_AN_INTERVAL, WARM_UP_INTERVALS = (20, 3) if GPU else (1, 2)
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312, "V100": 125}  # dense fp16


def peak_tflops() -> float:
    """The card's rating, or else the best that a large matrix product reaches here."""
    name = torch.cuda.get_device_name() if GPU else ""
    if rated := next((peak for card, peak in _PEAK_TFLOPS.items() if card in name), None):
        return rated
    size, seconds = 8192 if GPU else 2048, []
    matrix = torch.randn(size, size, device="cuda" if GPU else "cpu", dtype=torch.float16 if GPU else torch.float32)
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e12


@cache
def _lengths(model: Path, train: Path) -> np.ndarray:
    windower = Windower(TextTokenizer.of(tokenizer_of(model)), WindowSettings())
    return np.array([window.tokens for window in windower.cut(read_files([train], Use.TRAIN).examples)])


def measure(shape: str, name: str, options: Options) -> dict[str, Any]:
    """One contender's figures, or its `error`."""
    log.info("%s encoder: %s", shape, name)
    batch, every = SHAPES[shape].batch, STEPS_IN_AN_INTERVAL
    settings = {
        "model_name_or_path": random_encoder(shape, options),
        "train_file": options.train,
        "validation_file": options.dev,
        "output_dir": options.scratch / f"{shape}-{name}",
        "cache_dir": options.scratch / f"{shape}-{name}-cache",  # everyone starts cold
        "batch_size": batch,
        "max_steps": every * (WARM_UP_INTERVALS + options.intervals),
        "logging_steps": every,
        "max_eval_samples": options.questions,
        "per_device_eval_batch_size": 64 if GPU else 8,
        **OURS.get(name, {}),
    }
    if "xlrc" in name:  # the text stands in for its own translation: the work is the same
        settings |= {"train_translations": f"zh={options.train}", "validation_translations": f"zh={options.dev}"}
        settings["source_dropout"] = 0
    module = f"mrc_ds.proving.{'peer' if name in PEERS else 'ours'}"
    found = in_child(module, {"settings": settings, **PEERS.get(name, {})})
    if "error" not in found:
        lengths = _lengths(options.model, options.train)
        order = TrainingOrder(lengths, batch_size=batch, per_pass=None, ranks=1, seed=42)
        flops = SHAPES[shape].flops(lengths) * (2 if "xlrc" in name else 1)
        timed = {int(step): s for step, s in found["intervals"].items() if int(step) > every * WARM_UP_INTERVALS}
        work = sum(flops[order.windows(last - back)].sum() for last in timed for back in range(every))
        found["windows_per_second"] = [every * batch / seconds for seconds in timed.values()]
        found["tflops"] = work / sum(timed.values()) / 1e12
        steady = WARM_UP_INTERVALS * statistics.median(timed.values())
        found["warm_up"] = max(sum(found["intervals"].values()) - sum(timed.values()) - steady, 0)
    return found


def rows(shape: str, name: str, options: Options) -> list[Row]:
    label = f"{shape} {name}"
    if name in PEERS and not find_spec("accelerate"):
        return [Row(label, "skip", detail="the Trainer of transformers needs `pip install accelerate`")]
    found = measure(shape, name, options)
    if "error" in found:
        log.warning("%s", found["error"])
        too_large = "out of memory" in found["error"].lower()  # the shapes are fixed, and cards are not
        cause = "too large for this device" if too_large else found["error"].splitlines()[-1][:300]
        return [Row(label, "skip" if too_large else "fail", detail=cause)]
    chosen = f"; auto chose {', '.join(found['chosen'])}" if found.get("chosen") else ""
    detail = f"{spread(found['windows_per_second'])} windows/s, {found['memory_gib']:.1f} GiB{chosen}"
    return [Row(label, "measured", detail=detail, figures=found | {"shape": shape, "contender": name})]


def figures_table(results: dict[str, Any], peak: float) -> str:
    """Of the contenders on one shape. `peak` is in TFLOPS."""
    speeds = {name: statistics.median(r["windows_per_second"]) for name, r in results.items() if "error" not in r}
    best, usual = max(speeds.get("peer", 0), speeds.get("peer-compiled", 0)), speeds.get("peer-deepspeed")
    cells = [
        [
            name,
            spread(found["windows_per_second"]),
            *(f"{speeds[name] / peer:.2f}" if peer else "-" for peer in (best, usual)),
            f"{100 * found['tflops'] / peak:.0f} %",
            " / ".join(f"{found[key]:.1f}" for key in ("memory_gib", "reserved_gib") if key in found),
            *(f"{found[key]:.1f}" for key in ("start_up", "warm_up", "predict", "whole")),
        ]
        for name, found in results.items()
        if name in speeds
    ]
    header = ["", "windows/s", "× best", "× usual", "of peak", "GiB", "start-up s", "compile s", "predict s", "whole s"]
    failures = [f"{name} failed:\n{found['error']}" for name, found in results.items() if name not in speeds]
    return "\n".join([table(header, cells), *failures])
