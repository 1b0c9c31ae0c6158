"""Forward and backward as CUDA graphs: one graph a bucket, all captured before the first step.

Their memory is fixed from then on. They share one pool for activations, which is safe as none keeps anything there
from one replay to the next, and they all add to one gradient, which lies outside the pool.
"""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mrc_ds.data.batches import Batch
from mrc_ds.data.buckets import Bucket, Ladder, Piece
from mrc_ds.training.objective import Losses, Objective

Work = Callable[[], object]
Pass = Batch | list[Piece]  # as it is, or cut and padded to the shapes of the graphs


def capture(works: Sequence[Work], device: torch.device) -> list[Work]:
    """What replays each. Give the largest first, so that the others fit in the blocks that it leaves in the pool."""
    gc.collect()  # a graph that is destroyed during a capture would spoil it
    outer, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    pool, replays = torch.cuda.graph_pool_handle(), list[Work]()
    side.wait_stream(outer)
    with torch.random.fork_rng([device]), torch.cuda.stream(side):
        # Compiling, tuning and cuBLAS's workspace for this stream cannot happen in a capture.
        for work in (works[0], *works):
            work()
        for work in works:
            graph = torch.cuda.CUDAGraph()
            # Entering frees the memory of the warm-up. NCCL's watchdog may call CUDA from its thread meanwhile.
            with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                work()
            replays.append(graph.replay)
    outer.wait_stream(side)
    return replays


def _tensors(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


class Replays:
    """The model as it is now, in training or not, for every bucket of the ladder."""

    def __init__(self, objective: Objective, ladder: Ladder) -> None:
        self.objective, self.ladder = objective, ladder
        self._parameters = [parameter for parameter in objective.model.parameters() if parameter.requires_grad]
        self._device = self._parameters[0].device
        self._gradients = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._losses: dict[str, Tensor] = {}
        self._scale = torch.ones((), device=self._device)
        self._graphs: dict[Bucket, tuple[list[Tensor], Work]] = {}
        self._capture()

    def _addresses(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self._parameters]

    def _capture(self) -> None:
        self._graphs.clear()
        buckets = self.ladder.buckets[::-1]
        batches = [self.ladder.blank(bucket).map(lambda part: part.to(self._device, copy=True)) for bucket in buckets]
        replays = capture([partial(self._add_pass, batch) for batch in batches], self._device)
        self._graphs = dict(zip(buckets, zip(map(_tensors, batches), replays, strict=True), strict=True))
        self._captured_at = self._addresses()

    def _add_pass(self, batch: Batch) -> None:
        """What a graph does. `autograd.grad` runs none of DeepSpeed's hooks."""
        with torch.enable_grad():
            losses = self.objective.losses(batch)
            gradients = torch.autograd.grad(losses["loss"] * self._scale, self._parameters, allow_unused=True)
        for total, gradient in zip(self._gradients, gradients, strict=True):
            if gradient is not None:
                total.add_(gradient)
        for name, loss in losses.items():
            if name not in self._losses:  # in the warm-up, so outside the pool
                self._losses[name] = torch.zeros_like(loss)
            self._losses[name].add_(loss.detach())

    def losses(self, pieces: Sequence[Piece], scale: float) -> Losses:
        """As `Objective` gives them. Run `loss` backward before the next call.

        The backward pass has then been done already, so `scale` must foretell the factor that the loss will get:
        in fp16 it keeps the gradients in range.
        """
        if self._addresses() != self._captured_at:  # a graph reads the weights where they lay
            self._capture()
        torch._foreach_zero_([*self._gradients])
        torch._foreach_zero_([*self._losses.values()])
        self._scale.fill_(scale)
        for bucket, batch in pieces:
            inputs, replay = self._graphs[bucket]
            for target, source in zip(inputs, _tensors(batch), strict=True):
                target.copy_(source, non_blocking=True)
            replay()
        losses = {name: loss.clone() for name, loss in self._losses.items()}
        return losses | {"loss": _HandOver.apply(losses["loss"], self._gradients, scale, *self._parameters)}


class _HandOver(torch.autograd.Function):
    """Gives autograd, and so DeepSpeed, a copy of the gradients: in the same order on every rank and in every pass."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], scale: float, *parameters: Tensor) -> Tensor:
        ctx.gradients, ctx.scale = gradients, scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        correction = factor / ctx.scale  # 1, if the scale was foretold rightly
        return None, None, None, *(gradient * correction for gradient in ctx.gradients)
