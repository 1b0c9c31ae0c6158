"""The weights that a pass reads, as opposed to the optimizer's copies. All ranks call these together."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mrc_ds.modeling.model import Model
from mrc_ds.system import ranks
from mrc_ds.system.errors import Interrupted
from mrc_ds.training.zero import backend


def _is_sharded(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


def read_weights(model: Model) -> dict[str, Tensor]:
    """Those that train, by their stored names, on rank 0. Under ZeRO-3 no card has room, so they are on the CPU."""
    weights: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            with backend.deepspeed().zero.GatheredParameters(parameter):
                if ranks.is_main():
                    whole = parameter.data.to("cpu", copy=True) if _is_sharded(parameter) else parameter.data
                    weights |= {slot.name: slot.of(whole) for slot in model.layout[name]}
    return weights


@contextmanager
def standing_in(model: Model, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Within the block, the model reads rank 0's `weights`. Afterwards it has its own again, to the bit."""
    if not ranks.on_main(lambda: bool(weights), may_take_long=False):
        yield
        return
    own = {name: weight.to("cpu", copy=True) for name, weight in read_weights(model).items()}
    _write(model, weights)
    try:
        yield
    except Interrupted:  # which all ranks raise together, and then save. After any other fault, one might be missing
        _write(model, own)
        raise
    _write(model, own)


def _write(model: Model, weights: Mapping[str, Tensor]) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            with backend.deepspeed().zero.GatheredParameters(parameter, modifier_rank=0):
                for slot in model.layout[name] if ranks.is_main() else ():
                    if slot.name in weights:
                        slot.of(parameter.data).copy_(weights[slot.name].to(parameter.device))
            if not _is_sharded(parameter):  # else DeepSpeed has sent it
                torch.distributed.broadcast(parameter.data, 0)
