"""python -m benchmarks [SUITE...]: prints tables, on a GPU if there is one and else on the CPU."""

import argparse
import platform
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.common import GPU, ROOT, SHAPES, Options
from benchmarks.training import OURS, PEERS
from mrc_ds.system.files import write_json
from mrc_ds.system.logs import show_logs

SUITES = ("training", "kernels", "growth", "large")


def main() -> None:
    data = ROOT.parent / "shared/data/cmrc2018"
    contenders = [*PEERS, *(OURS if GPU else ("span", "esp", "xlrc", "esp+xlrc"))]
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
    given = vars(parser.parse_args())
    suites, output = given.pop("suites"), given.pop("output")
    if not set(suites) <= set(SUITES):
        parser.error(f"the suites are {', '.join(SUITES)}")
    if not (given["train"].exists() and given["dev"].exists()):
        parser.error("pass --train and --dev; `mrc-ds download cmrc2018` fetches them")
    given |= {name: given[name].resolve() for name in ("train", "dev")}

    show_logs()
    device = torch.cuda.get_device_name() if GPU else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    print(device, *(f"{name} {version(name)}" for name in ("torch", "transformers", "deepspeed")), sep="; ")
    results = {}
    with tempfile.TemporaryDirectory(prefix="mrc-benchmarks-") as scratch:
        for suite in suites:
            text, results[suite] = import_module(f"benchmarks.{suite}").run(Options(scratch=Path(scratch), **given))
            print(f"\n## {suite}\n{text}", flush=True)
            if output:
                write_json(output, {"device": device, **results})


if __name__ == "__main__":
    main()
