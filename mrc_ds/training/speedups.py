"""Gradient checkpointing, compiling and CUDA graphs, applied to a plain model from outside."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from mrc_ds.data.batches import Batch
from mrc_ds.modeling.fusing import Fused
from mrc_ds.modeling.model import Model, ModelOutput
from mrc_ds.settings.groups import Settings
from mrc_ds.system import ranks
from mrc_ds.training.ds_config import Zero
from mrc_ds.training.planning import reads_translations

log = logging.getLogger(__name__)


def checkpoint_layers(model: Model) -> None:
    for module in model.modules():
        if isinstance(module, Fused):
            module.recompute = True
    model.encoder.checkpoint_layers()


def _why_not_compiled(model: Model, zero: Zero) -> str | None:
    if zero.stage == 3 or zero.offloads:
        return "ZeRO-3 and offload move the weights"
    return None if model.encoder.packed else "the encoder is not packed"


def compile_layers(model: Model, zero: Zero) -> None:
    if reason := _why_not_compiled(model, zero):
        log.warning("--torch_compile is off, as %s.", reason)
        return
    model.encoder.compile_layers()


def can_replay(model: Model, zero: Zero, settings: Settings, passes: int) -> bool:
    obstacles = {
        "there is no GPU": ranks.device().type != "cuda",
        "the shapes are not fixed": not model.head_class.has_fixed_shapes or reads_translations(settings),
        "a step has several passes, and each replay overwrites the gradients": passes > 1,
        "gradient checkpointing is on": settings.gradient_checkpointing,
    }
    reason = _why_not_compiled(model, zero) or next((reason for reason, found in obstacles.items() if found), None)
    if reason:
        log.warning("--cuda_graphs is off, as %s.", reason)
    return not reason


class OneShape(nn.Module):
    """The model for batches of one shape, taking only tensors and giving only tensors, as a graph must."""

    def __init__(self, model: Model, batch: Batch) -> None:
        super().__init__()
        self.model = model
        self.leaves, self.structure = tree_flatten(batch)

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        losses: dict[str, Tensor] = Model.forward(self.model, tree_unflatten(leaves, self.structure)).losses
        return losses


def replay_graphs(model: Model) -> None:
    """Training then replays one pair of CUDA graphs per bucket, captured when the bucket is first met.

    The graphs share their memory, which is safe as each pair is replayed whole before the next.
    """
    pool, graphs = torch.cuda.graph_pool_handle(), dict[tuple[int, int], Any]()

    def forward(batch: Batch, with_middle: bool = False) -> ModelOutput:
        if not model.training:
            return Model.forward(model, batch, with_middle)
        tensors = tuple(leaf for leaf in tree_flatten(batch)[0] if isinstance(leaf, Tensor))
        bucket = batch.windows.rows, batch.segments.rows
        if bucket not in graphs:
            inputs = tuple(tensor.clone() for tensor in tensors)
            graphs[bucket] = torch.cuda.make_graphed_callables(OneShape(model, batch), inputs, pool=pool)
        return ModelOutput(torch.empty(0), None, graphs[bucket](*tensors), {})  # a step needs only the losses

    model.forward = forward  # type: ignore[method-assign]
