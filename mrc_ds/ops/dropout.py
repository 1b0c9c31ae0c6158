"""Dropout. On a CPU torch draws one number per element on one thread; we cut each 64-bit draw into four."""

import torch
from torch import Tensor

_LEVELS = 1 << 16


def keep_mask(like: Tensor, chance: float) -> tuple[Tensor, float]:
    """Ones and zeros in the shape of `like`, and the factor that keeps the mean. The chance is exact to 2**-16."""
    dropped = min(round(chance * _LEVELS), _LEVELS - 1)
    bits = torch.empty(-(-like.numel() // 4), dtype=torch.int64, device=like.device).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: like.numel()].view(like.shape)
    return draws.ge_(dropped - _LEVELS // 2).to(like.dtype), _LEVELS / (_LEVELS - dropped)


def dropout(values: Tensor, chance: float) -> Tensor:
    """Pass a chance of 0 outside training."""
    if not chance:
        return values
    if values.device.type != "cpu" or torch.compiler.is_compiling():
        return torch.nn.functional.dropout(values, chance)
    mask, factor = keep_mask(values, chance)
    return values * mask.mul_(factor)
