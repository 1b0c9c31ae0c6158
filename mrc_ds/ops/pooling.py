"""Segment mean pooling: the CUDA kernels as torch operators, and their twins."""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mrc_ds.ops import nvrtc, switches
from mrc_ds.system.errors import first_line

log = logging.getLogger(__name__)


def segment_mean(tokens: Tensor, offsets: Tensor) -> Tensor:
    """[T, h] and [S + 1] rising offsets to [S, h]: the mean of each segment's rows, or 0 if it has none."""
    if tokens.dim() != 2 or offsets.dim() != 1 or offsets.dtype != torch.int32 or offsets.device != tokens.device:
        raise ValueError("segment_mean takes tokens [T, h] and int32 offsets [S + 1] on the same device")
    means: Tensor = _forward(tokens, offsets)
    return means


def _segment_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """From 1. The rows before all segments get 0, and those after them S + 1."""
    return torch.searchsorted(offsets, torch.arange(rows, dtype=offsets.dtype, device=offsets.device), right=True)


def forward_twin(tokens: Tensor, offsets: Tensor) -> Tensor:
    wide = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
    sums = wide.new_zeros(offsets.shape[0] + 1, wide.shape[1])
    sums.index_add_(0, _segment_of_rows(offsets, wide.shape[0]), wide)
    return (sums[1:-1] / offsets.diff().clamp(min=1)[:, None]).to(tokens.dtype)


def backward_twin(grads: Tensor, offsets: Tensor, rows: int) -> Tensor:
    wide = grads.to(torch.promote_types(grads.dtype, torch.float32))
    shares = (wide / offsets.diff().clamp(min=1)[:, None]).to(grads.dtype)
    return torch.nn.functional.pad(shares, (0, 0, 1, 1)).index_select(0, _segment_of_rows(offsets, rows))


def run_kernel(direction: str, source: Tensor, offsets: Tensor, rows: int) -> Tensor:
    source, offsets, target = source.contiguous(), offsets.contiguous(), source.new_empty(rows, source.shape[1])
    if target.numel():
        nvrtc.run(nvrtc.plan(direction, source, offsets, target), source.device)
    return target


@cache
def why_no_kernels(device: torch.device) -> str | None:
    """Builds the kernels on first use and holds them to their twins. None if they are fit to use."""
    if device.type != "cuda":
        return "there is no GPU"
    try:
        offsets = torch.tensor([0, 1, 1, 40, 45], dtype=torch.int32, device=device)
        for dtype in nvrtc.C_TYPES:
            tokens = torch.arange(45 * 264, device=device).sin().view(45, 264).to(dtype)
            means = forward_twin(tokens, offsets)
            torch.testing.assert_close(run_kernel("forward", tokens, offsets, 4), means)
            torch.testing.assert_close(run_kernel("backward", means, offsets, 45), backward_twin(means, offsets, 45))
    except Exception as error:  # a missing wheel, an NVRTC too old for the card, a driver too old for NVRTC
        reason = f"{type(error).__name__}: {first_line(error)}"
        log.warning("The CUDA pooling kernels cannot be used (%s). Their slower PyTorch twins run instead.", reason)
        return reason
    return None


def _has_kernel(tensor: Tensor) -> bool:
    return switches.current().kernels and tensor.dtype in nvrtc.C_TYPES and why_no_kernels(tensor.device) is None


@torch.library.custom_op("mrc_ds::segment_mean", mutates_args=())
def _forward(tokens: Tensor, offsets: Tensor) -> Tensor:
    if _has_kernel(tokens):
        return run_kernel("forward", tokens, offsets, offsets.shape[0] - 1)
    return forward_twin(tokens, offsets)


@torch.library.custom_op("mrc_ds::segment_mean_backward", mutates_args=())
def _backward(grads: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return run_kernel("backward", grads, offsets, rows) if _has_kernel(grads) else backward_twin(grads, offsets, rows)


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.rows = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


_forward.register_fake(lambda tokens, offsets: tokens.new_empty(offsets.shape[0] - 1, tokens.shape[1]))
_backward.register_fake(lambda grads, offsets, rows: grads.new_empty(rows, grads.shape[1]))
_forward.register_autograd(
    lambda ctx, grads: (_backward(grads, ctx.saved_tensors[0], ctx.rows), None), setup_context=_remember
)
