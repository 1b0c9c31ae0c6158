"""Few, large, aligned parameters: DeepSpeed's cost in a step is per tensor, not per byte."""

import math
from collections.abc import Iterator, Set
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

ALIGNMENT = 8  # elements: 16 bytes in half precision


class Slot(NamedTuple):
    """Where a named weight lies in a parameter."""

    name: str
    offset: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, parameter: Tensor) -> Tensor:
        return parameter.view(-1)[self.offset : self.offset + self.size].view(self.shape)


class Fused(nn.Module):
    """Runs a plain module whose weights are views of two parameters: `matrices`, which decay, and `vectors`.

    Both always get a whole gradient, whatever the module does with the data, as ZeRO-2 and 3 require. Frozen weights
    are gathered in a third parameter. Those in `apart` get parameters of their own, as a technique's new weights must:
    they have their values already, and those of the encoder are loaded later.
    """

    def __init__(self, inner: nn.Module, apart: Set[nn.Parameter] = frozenset()) -> None:
        super().__init__()
        self.inner = inner
        self.recompute = False  # gradient checkpointing
        self.sharded = False  # ZeRO-3 takes the parameters' storage away between forward and backward
        self.slots: dict[str, list[Slot]] = {}
        self._cuts: dict[str, list[int]] = {}
        self._homes: dict[str, tuple[dict[str, Any], str, Tensor]] = {}  # outside a call, a weight has only its shape
        groups: dict[str, dict[str, nn.Parameter]] = {}
        for name, weight in inner.named_parameters():
            kind = "frozen" if not weight.requires_grad else "matrices" if weight.dim() > 1 else "vectors"
            groups.setdefault(f"added_{kind}" if weight in apart else kind, {})[name] = weight
        for group, members in sorted(groups.items()):
            self._gather(group, members)

    def _gather(self, group: str, members: dict[str, nn.Parameter]) -> None:
        pieces = [nn.functional.pad(w.detach().flatten(), (0, -w.numel() % ALIGNMENT)) for w in members.values()]
        self._cuts[group] = [piece.numel() for piece in pieces]
        self.slots[group] = []
        for number, (name, weight) in enumerate(members.items()):
            self.slots[group].append(Slot(name, sum(self._cuts[group][:number]), tuple(weight.shape)))
            path, _, attribute = name.rpartition(".")
            owner = self.inner.get_submodule(path)
            delattr(owner, attribute)
            vars(owner)[attribute] = absent = torch.empty_like(weight, device="meta")
            self._homes[name] = vars(owner), attribute, absent
        self.register_parameter(group, nn.Parameter(torch.cat(pieces), requires_grad=not group.endswith("frozen")))

    def forward(self, *inputs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._run, *inputs, use_reentrant=False)
        with self._saving_by_reference() if self.sharded else nullcontext():
            return self._run(*inputs)

    def _run(self, *inputs: Any) -> Any:
        for group, slots in self.slots.items():
            for slot, piece in zip(slots, getattr(self, group).split(self._cuts[group]), strict=True):
                home, attribute, _ = self._homes[slot.name]
                exact = piece if piece.shape[0] == slot.size else piece[: slot.size]
                home[attribute] = exact.view(slot.shape) if len(slot.shape) != 1 else exact
        try:
            return self.inner(*inputs)
        finally:
            for home, attribute, absent in self._homes.values():
                home[attribute] = absent

    @contextmanager
    def _saving_by_reference(self) -> Iterator[None]:
        """A view saved for backward would keep the whole gathered parameter alive. Save where it lies instead."""
        whole = {parameter.untyped_storage().data_ptr(): parameter for parameter in self.parameters(recurse=False)}

        def pack(tensor: Tensor) -> Any:
            parameter = whole.get(tensor.untyped_storage().data_ptr())
            if parameter is None:
                return tensor.detach()
            return parameter, tensor.shape, tensor.stride(), tensor.storage_offset() - parameter.storage_offset()

        def unpack(saved: Any) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            parameter, shape, stride, offset = saved
            view: Tensor = parameter.detach().as_strided(shape, stride, parameter.storage_offset() + offset)
            return view

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield


def layout_of(model: nn.Module) -> dict[str, list[Slot]]:
    """For each parameter of a model, the named weights in it. The names are those that the unfused model has."""
    layout = {}
    for name, parameter in model.named_parameters():
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        if isinstance(owner, Fused):
            layout[name] = [slot._replace(name=f"{path}.{slot.name}") for slot in owner.slots[attribute]]
        else:
            layout[name] = [Slot(name, 0, tuple(parameter.shape))]
    return layout
