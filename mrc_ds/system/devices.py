"""Whether this torch can use a card, and what a device can compute in."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from mrc_ds.system.errors import Failure, first_line

if TYPE_CHECKING:
    import torch

CURE = (
    "Install a torch that suits the card and its driver: the build at https://download.pytorch.org/whl/cu126 serves "
    "the V100 and drivers before R580. To use the CPU instead, set DS_ACCELERATOR=cpu."
)


def cpu_is_chosen() -> bool:
    """By DeepSpeed's variable, or by hiding every card."""
    return os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def why_no_cuda() -> str:
    """The cause, where `torch.cuda.is_available()` is false. Only an attempt to start CUDA tells it."""
    import torch

    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} is built for CPUs alone."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot start CUDA {torch.version.cuda}: {first_line(error)}"
    return f"torch {torch.__version__} sees no GPU."


@cache
def why_no_kernels(index: int) -> str | None:
    """Torch calls a card available even if it has no code for it, and fails at the first kernel."""
    import torch

    card = torch.cuda.get_device_properties(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code (sm) runs on later cards of its own generation, and PTX (compute) on all later cards.
    if not built or any(
        (int(major), int(minor)) <= (card.major, card.minor) and (form == "compute" or int(major) == card.major)
        for form, major, minor in built
    ):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {card.name}, which is sm_{card.major}{card.minor}. "
        f"It is built for {', '.join(torch.cuda.get_arch_list())}."
    )


def has_bf16(device: "torch.device") -> bool:
    """False on cards older than the A100, such as the V100 and T4, where torch only emulates bf16, slowly."""
    import torch

    if device.type != "cuda":
        return True
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def other_precisions(device: "torch.device", current: str) -> list[str]:
    """The precisions worth trying on this device when numbers overflow in `current`, the fastest first."""
    if current == "fp32":
        return []
    return ["bf16", "fp32"] if current == "fp16" and has_bf16(device) else ["fp32"]


def not_finite(what: str, device: "torch.device", dtype: "torch.dtype") -> Failure:
    """For numbers that must not become a label or an answer. `what` is plural, as in "The model's logits"."""
    used = {"torch.float16": "fp16", "torch.bfloat16": "bf16"}.get(str(dtype), "fp32")
    wider = " or ".join(other_precisions(device, used))
    diverged = "Its weights are damaged, or its training has diverged: train again with a lower --learning_rate."
    return Failure(f"{what} are not finite. {f'Try --precision {wider}.' if wider else diverged}")


@contextmanager
def advising_on_memory(doing: str) -> Iterator[None]:
    """For work that has a journal and a --batch_size."""
    import torch

    try:
        yield
    except torch.OutOfMemoryError:
        raise Failure(f"{doing}: out of memory. Lower --batch_size; finished work is kept.") from None
