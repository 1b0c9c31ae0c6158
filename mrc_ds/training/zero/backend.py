"""Imports and starts DeepSpeed: quietly, on the device that we chose, and building only the ops that we use."""

import logging
import os
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import torch

from mrc_ds.system import devices, ranks
from mrc_ds.system.cache import cache_root
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.files import locked, value_digest


def load_deepspeed() -> Any:
    """Only imports the module."""
    import deepspeed.runtime.compiler

    # ZeRO imports the Muon optimizer just to see that ours is another. Muon's decorators would load all of torch's
    # compiler, which is a seventh of a job's start.
    compiler = deepspeed.runtime.compiler
    decorator, compiler.compile = compiler.compile, lambda: compiler.dummy_decorator
    try:
        import deepspeed.runtime.zero.muon.muon_optimizer
    finally:
        compiler.compile = decorator
    return deepspeed


@cache
def deepspeed() -> Any:
    """The `deepspeed` module, joined to our ranks."""
    ranks.join()
    os.environ.setdefault("DS_ACCELERATOR", ranks.device().type)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
    with redirect_stdout(sys.stderr):  # its logger keeps the stream that it finds here
        module = load_deepspeed()
        logging.getLogger("DeepSpeed").setLevel(logging.WARNING if ranks.is_main() else logging.ERROR)
        # Else it would probe the compilers, and on a CPU build a shared-memory op that serves only inference.
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]
        module.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)
    return module


@contextmanager
def restoring_torch() -> Iterator[None]:
    """ZeRO-3 replaces `functional.linear` for the whole process, which would reach a chain's later stages."""
    linear = torch.nn.functional.linear
    try:
        yield
    finally:
        torch.nn.functional.linear = linear


def precisions() -> list[str]:
    """Those in which this device can train, the narrowest range first."""
    accelerator = deepspeed().get_accelerator()
    bf16 = accelerator.is_bf16_supported() and devices.has_bf16(ranks.device())  # DeepSpeed counts emulation
    return [
        name for name, found in {"fp16": accelerator.is_fp16_supported(), "bf16": bf16, "fp32": True}.items() if found
    ]


def check_precision(precision: str) -> None:
    if precision not in (usable := precisions()):
        kind = "GPU" if ranks.device().type == "cuda" else "CPU"
        raise UserError(f"This {kind} has no {precision}. Use --precision {' or '.join(usable)}.")


def cpu_adam() -> Any:
    """The class `DeepSpeedCPUAdam`, with its op built for this processor. Beside a GPU it is built in another way."""
    deepspeed()
    from deepspeed.ops.adam import DeepSpeedCPUAdam
    from deepspeed.ops.op_builder import CPUAdamBuilder

    cpuinfo = Path("/proc/cpuinfo")
    features = re.findall(r"(?m)^(?:flags|Features).*", cpuinfo.read_text())[:1] if cpuinfo.exists() else []
    versions = sys.version, torch.__version__, deepspeed().__version__
    key = value_digest([platform.machine(), features, ranks.device().type, *versions])[:16]
    before = dict(os.environ)
    folder = Path(before.get("TORCH_EXTENSIONS_DIR") or cache_root() / "builds") / key
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja, if the environment is not active
    try:
        with locked(folder / ".lock"), redirect_stdout(sys.stderr):
            for stale in folder.glob("*/lock"):  # left by a killed build; torch would wait on it for ever
                stale.unlink()
            CPUAdamBuilder().load(verbose=False)
    except Exception as error:  # DeepSpeed's builders raise kinds of their own
        raise UserError(
            f"Offload needs DeepSpeed's CPU optimizer, which could not be built: {first_line(error)}\n"
            "Install a C++ compiler, or use a configuration without offload."
        ) from None
    finally:
        os.environ.pop("TORCH_EXTENSIONS_DIR")
        os.environ.update(before)
    return DeepSpeedCPUAdam
