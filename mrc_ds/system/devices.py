"""What a device can compute in."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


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
