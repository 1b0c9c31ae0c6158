"""Rotary positions (Su et al. 2021). The angles stay in fp32, as far positions would blur in half precision."""

import torch
from torch import Tensor


def rotary_frequencies(head_width: int, theta: float, device: torch.device | None = None) -> Tensor:
    """[d / 2]"""
    frequencies: Tensor = 1.0 / theta ** (torch.arange(0, head_width, 2, device=device).float() / head_width)
    return frequencies


def rotary_tables(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """cos and sin, each [T, 1, d / 2]."""
    angles = positions[:, None, None].float() * frequencies
    return angles.cos(), angles.sin()


def turned(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Queries or keys, [T, heads, d], turned by their positions."""
    x, y = heads.chunk(2, dim=2)
    halves = torch.addcmul(x * cos, y, sin, value=-1), torch.addcmul(y * cos, x, sin)
    return torch.cat(halves, dim=2).to(heads.dtype)
