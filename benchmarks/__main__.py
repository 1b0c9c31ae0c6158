"""python -m benchmarks [SUITE...]: prints tables, on a GPU if there is one and else on the CPU."""

import argparse
import platform
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks import growth
from mrc_ds.proving import kernels, large, speed
from mrc_ds.proving.speed import HEADS, OURS, PEERS
from mrc_ds.proving.workloads import GPU, MODEL, SHAPES, Options, local_model
from mrc_ds.system.files import write_json
from mrc_ds.system.logs import show_logs

Suite = Callable[[Options], tuple[str, Any]]  # gives a table, and every measurement
SUITES = ("training", "kernels", "growth", "large")


def training(given: argparse.Namespace, options: Options) -> tuple[str, Any]:
    peak, tables, results = given.peak_tflops or speed.peak_tflops(), [], {}
    for shape in given.shapes:
        results[shape] = found = {name: speed.measure(shape, name, options) for name in given.contenders}
        tables.append(f"{shape} encoder, batch {SHAPES[shape].batch}; peak {peak:.3g} TFLOPS")
        tables.append(speed.figures_table(found, peak) + "\n")
    return "\n".join(tables), results


def main() -> None:
    data = Path(__file__).resolve().parents[2] / "shared/data/cmrc2018"
    contenders = [*PEERS, *(OURS if GPU else HEADS)]
    parser = argparse.ArgumentParser("python -m benchmarks", formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("suites", nargs="*", default=SUITES[:3], help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--train", type=Path, default=data / "train.json.gz", help="CMRC 2018 train")
    parser.add_argument("--dev", type=Path, default=data / "dev.json.gz", help="CMRC 2018 dev")
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=["base", "large"] if GPU else ["small"], help="encoders"
    )
    parser.add_argument("--contenders", nargs="+", choices=[*PEERS, *OURS], default=contenders, help="who trains")
    parser.add_argument("--intervals", type=int, default=5, help="timed intervals, of 20 steps on a GPU and 1 on a CPU")
    parser.add_argument("--questions", type=int, default=None if GPU else 16, help="dev questions to predict")
    parser.add_argument("--peak_tflops", type=float, help="the device's peak, if it is not a known card")
    parser.add_argument("--output", type=Path, help="also write every measurement to this JSON file")
    given = parser.parse_args()
    if not set(given.suites) <= set(SUITES):
        parser.error(f"the suites are {', '.join(SUITES)}")
    if not (given.train.exists() and given.dev.exists()):
        parser.error("pass --train and --dev; `mrc-ds download cmrc2018` fetches them")
    suites: list[Suite] = [partial(training, given), kernels.run, growth.run, large.run]

    show_logs()
    device = torch.cuda.get_device_name() if GPU else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    print(device, *(f"{name} {version(name)}" for name in ("torch", "transformers", "deepspeed")), sep="; ")
    results = {}
    with tempfile.TemporaryDirectory(prefix="mrc-benchmarks-") as scratch:
        places = local_model(MODEL), given.train.resolve(), given.dev.resolve(), Path(scratch), Path(scratch)
        for suite in given.suites:
            text, results[suite] = suites[SUITES.index(suite)](Options(*places, given.intervals, given.questions))
            print(f"\n## {suite}\n{text}", flush=True)
            if given.output:
                write_json(given.output, {"device": device, **results})


if __name__ == "__main__":
    main()
