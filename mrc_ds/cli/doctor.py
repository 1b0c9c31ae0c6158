"""`mrc-ds doctor`: what this machine will use, with each fast path checked against its twin."""

import os
import shutil
from collections.abc import Callable
from importlib.metadata import version

import torch

from mrc_ds.data.batches import Ragged
from mrc_ds.ops import attention, nvrtc, pooling
from mrc_ds.system import devices, ranks
from mrc_ds.system.cache import cache_root
from mrc_ds.system.errors import Failure, first_line
from mrc_ds.training.tracking import wandb_mode
from mrc_ds.training.zero import backend


def examine() -> tuple[list[tuple[str, str, str]], bool]:
    """Rows of subject, verdict and detail; and whether training can work here."""
    checks: dict[str, Callable[[], str]] = {
        "packages": lambda: ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "deepspeed")),
        "device": _device,
        "DeepSpeed": _deepspeed,
        "attention": lambda: _attention(ranks.device()),
        "pooling": lambda: _pooling(ranks.device()),
        "offload": lambda: "a C++ compiler is there" if shutil.which("c++") else "not available: no C++ compiler",
        "cache": _cache,
        "W&B": lambda: f"logs {wandb_mode()}",
        "Slurm": lambda: shutil.which("sbatch") or "not installed",
    }
    rows = []
    for subject, check in checks.items():
        try:
            rows.append((subject, "ok", check()))
        except Failure as failure:
            rows.append((subject, "FAILED", " ".join(str(failure).splitlines())))
        except Exception as error:  # whatever goes wrong is the finding
            rows.append((subject, "FAILED", f"{type(error).__name__}: {first_line(error)}"))
    return rows, all(verdict == "ok" for _, verdict, _ in rows)


def _device() -> str:
    device = ranks.device()
    if device.type == "cpu":
        found = f"CPU, {torch.get_num_threads()} threads, so training defaults to fp32."
        if shutil.which("nvidia-smi") and not devices.cpu_is_chosen():
            found += f" nvidia-smi is installed, but {devices.why_no_cuda()} {devices.CURE}"
        return found
    card = torch.cuda.get_device_properties(device)
    return (
        f"{torch.cuda.device_count()} × {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    )


def _deepspeed() -> str:
    return f"trains in {', '.join(backend.precisions())}"


def _attention(device: torch.device) -> str:
    if device.type == "cpu":
        return "the PyTorch twin, as there is no GPU"
    runs = Ragged.of([5, 130, 1, 64])
    runs = runs._replace(offsets=runs.offsets.to(device))
    kernels = []
    for heads, width in ((12, 64), (1, 768)):  # an encoder's, and XLRC's
        parts = [
            torch.randn(200, heads, width, device=device, dtype=torch.float16, requires_grad=True) for _ in range(3)
        ]
        query, key, value = parts
        forms = attention.attention, attention.attention_twin
        outputs = [form(query, key, value, runs, runs, scale=width**-0.5) for form in forms]
        fused, twin = ((output, *torch.autograd.grad(output.sin().sum(), parts)) for output in outputs)
        torch.testing.assert_close(fused, twin, atol=2e-2, rtol=2e-2)
        kernels.append(attention.backend_for(device, torch.float16, width))
    return f"{kernels[0]} for encoders and {kernels[1]} for XLRC; both equal the twin"


def _pooling(device: torch.device) -> str:
    if device.type == "cuda":
        if reason := pooling.why_no_kernels(device):
            raise RuntimeError(f"the slower twins will run, as the kernels cannot be used: {reason}")
        return "the CUDA kernels are built, and equal their twins"
    try:
        nvrtc.build("sm_80")
    except (ImportError, RuntimeError):
        return "the PyTorch twin, as there is no GPU"
    return "the PyTorch twin, as there is no GPU; the CUDA kernels compile for sm_80"


def _cache() -> str:
    root = cache_root()
    root.mkdir(parents=True, exist_ok=True)
    if not os.access(root, os.W_OK):
        raise PermissionError(f"{root} is not writable; set MRC_CACHE")
    return f"{root}, {shutil.disk_usage(root).free / 2**30:.0f} GiB free"
