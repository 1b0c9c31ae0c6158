"""Training and prediction: us and both peers, on the same CMRC windows, batches, dropout and precision."""

import logging
import statistics
import time
from typing import Any

import numpy as np
import torch

from benchmarks.common import GPU, SHAPES, Options, in_child, random_encoder, spread
from mrc_ds.data.order import TrainingOrder
from mrc_ds.data.reading import Use, read_files
from mrc_ds.data.tokens import TextTokenizer, tokenizer_of
from mrc_ds.data.windows import Windower
from mrc_ds.runs.tables import table
from mrc_ds.settings.groups import WindowSettings

log = logging.getLogger("mrc_ds")

PEERS = {
    "peer": {"deepspeed": False, "compile": False},
    "peer-compiled": {"deepspeed": False, "compile": True},
    "peer-deepspeed": {"deepspeed": True, "compile": False},
}
OURS: dict[str, dict[str, Any]] = {
    **{head: {"head": head} for head in ("span", "esp", "xlrc", "esp+xlrc")},
    "span-padded": {"head": "span", "packed_encoder": False},
    "esp-compiled": {"head": "esp", "torch_compile": True},
    "esp-graphs": {"head": "esp", "cuda_graphs": True},
    "esp-compiled-graphs": {"head": "esp", "torch_compile": True, "cuda_graphs": True},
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


def run(options: Options) -> tuple[str, Any]:
    peak, tables, results = options.peak_tflops or peak_tflops(), [], {}
    for shape in options.shapes:
        results[shape] = found = _measure(shape, options, peak)
        tables.append(f"{shape} encoder, batch {SHAPES[shape].batch}; peak {peak:.3g} TFLOPS\n{_table(found)}")
    return "\n\n".join(tables), results


def _measure(shape: str, options: Options, peak: float) -> dict[str, Any]:
    encoder, batch, every = random_encoder(shape, options.scratch), SHAPES[shape].batch, STEPS_IN_AN_INTERVAL
    windower = Windower(TextTokenizer.of(tokenizer_of(encoder)), WindowSettings())
    lengths = np.array([window.tokens for window in windower.cut(read_files([options.train], Use.TRAIN).examples)])
    order = TrainingOrder(lengths, batch_size=batch, per_pass=None, ranks=1, seed=42)
    flops = SHAPES[shape].flops(lengths)

    results = {}
    for name in options.contenders:
        log.info("%s encoder: %s", shape, name)
        settings = {
            "model_name_or_path": encoder,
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
        results[name] = found = in_child(
            "peer" if name in PEERS else "ours", {"settings": settings, **PEERS.get(name, {})}
        )
        if "error" not in found:
            timed = {int(step): s for step, s in found["intervals"].items() if int(step) > every * WARM_UP_INTERVALS}
            work = sum(flops[order.windows(last - back)].sum() for last in timed for back in range(every))
            found["windows_per_second"] = [every * batch / seconds for seconds in timed.values()]
            found["share_of_peak"] = work * (2 if "xlrc" in name else 1) / sum(timed.values()) / (peak * 1e12)
            steady = WARM_UP_INTERVALS * statistics.median(timed.values())
            found["warm_up"] = max(sum(found["intervals"].values()) - sum(timed.values()) - steady, 0)
    return results


def _table(results: dict[str, Any]) -> str:
    speeds = {name: statistics.median(r["windows_per_second"]) for name, r in results.items() if "error" not in r}
    best, usual = max(speeds.get("peer", 0), speeds.get("peer-compiled", 0)), speeds.get("peer-deepspeed")
    rows = [
        [
            name,
            spread(found["windows_per_second"]),
            *(f"{speeds[name] / peer:.2f}" if peer else "-" for peer in (best, usual)),
            f"{100 * found['share_of_peak']:.0f} %",
            " / ".join(f"{found[key]:.1f}" for key in ("memory_gib", "reserved_gib") if key in found),
            *(f"{found[key]:.1f}" for key in ("start_up", "warm_up", "predict", "whole")),
        ]
        for name, found in results.items()
        if name in speeds
    ]
    header = ["", "windows/s", "× best", "× usual", "of peak", "GiB", "start-up s", "compile s", "predict s", "whole s"]
    failures = [f"{name} failed:\n{found['error']}" for name, found in results.items() if name not in speeds]
    return "\n".join([table(header, rows), *failures])
