"""Watches every call of torch. It refuses what CUDA would, and marks the results that would lie on the card."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.card import graphs
from tests.support.card.kernels import KERNELS
from tests.support.card.state import (
    CARD,
    HOST,
    during,
    is_meta,
    is_on_card,
    is_pinned,
    marked,
    memory_of,
    names_card,
    now,
    require,
    tensors_in,
    unwatched,
    wait,
)

# Their result, or its shape, has to come back to the host.
_WAITING = {
    *("item", "_local_scalar_dense", "equal"),
    *("nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Like the pointwise operators, these take a single number that lies on the host.
_TAKING_NUMBERS = {"fill_", "masked_fill", "masked_fill_", "index_fill_", "where", "floor_divide", "div_", "mul_"}
_ABOUT_LAYOUT = {"set_", "_has_compatible_shallow_copy_type", "is_same_size"}
_COPYING = {"copy_", "_foreach_copy_"}


@contextmanager
def watching():
    """torch's modes hold for one thread, so each thread enters this."""
    with Functions(), Operators():
        yield


class Functions(TorchFunctionMode):
    """Takes `device="cuda"` out of a call before a CPU build sees it, and marks the result in its place."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in (torch._C._nn._parse_to, torch.device):
            return func(*args, **kwargs)
        device, pinned = kwargs.get("device"), kwargs.pop("pin_memory", False)
        if device is not None and func in (torch.tensor, torch.as_tensor, torch.asarray):
            with during(makes_on_card=False):  # these make it on the host, and then copy it
                return func(*args, **kwargs | {"device": None}).to(device)
        on_card = any(map(is_on_card, tensors_in(args, kwargs))) if device is None else names_card(device)
        if on_card and device is not None:
            kwargs["device"] = HOST
        with during(makes_on_card=on_card):
            result = func(*args, **kwargs)
        if pinned:
            memory_of(result).pinned = True
        is_new = device is not None or getattr(func, "__name__", "") == "__deepcopy__"
        return marked(result, on_card) if is_new else result


class Operators(TorchDispatchMode):
    """Sees every operator, in the backward pass too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func.namespace == "mrc_ds":  # our own operators are Python, so what they call is watched in turn
            with self, Functions():
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        with unwatched():
            return _run(func, args, kwargs)


def _run(func, args, kwargs):
    name, given = func._opname, [tensor for tensor in tensors_in(args, kwargs) if not is_meta(tensor)]
    on_host = [tensor for tensor in given if not is_on_card(tensor)]
    if func.namespace == "c10d":
        require(not (now.in_nccl and on_host) or name == "barrier", f"NCCL's {name} was given a tensor on the host")
        return func(*args, **kwargs)
    if name in _ABOUT_LAYOUT:
        return func(*args, **kwargs)
    if name == "lift_fresh" and now.makes_on_card and args[0].dim():
        wait("a Python list as an index")
        return marked(func(*args))
    on_card = len(on_host) < len(given) if given else now.makes_on_card
    if names_card(kwargs.get("device")):
        on_card, kwargs["device"] = True, HOST
    if func.is_view:
        result = func(*args, **kwargs)
        if all(memory_of(view) is memory_of(args[0]) for view in tensors_in(result)):
            return result  # otherwise it was a `reshape` or a `to` that had to copy
    if not on_card:
        return func(*args, **kwargs)
    if given and not name.endswith("_like"):
        _check_arguments(func, args, kwargs)
        _check_devices(func, args, kwargs, on_host)
    kernel = KERNELS.get(name, func)
    result = kernel(*args, **kwargs)
    if torch.Tag.inplace_view not in func.tags:
        graphs.record(kernel, args, kwargs, result)
    return result if name in _COPYING else marked(result)


def _check_arguments(func, args, kwargs):
    name = func._opname
    by_mask = name in _INDEXING and any(index.dtype == torch.bool for index in tensors_in(args[1]))
    of_unknown_size = func is torch.ops.aten.repeat_interleave.Tensor and not kwargs.get("output_size")
    if name in _WAITING or by_mask or of_unknown_size:
        wait(name)
    if name in ("mm", "bmm", "addmm"):
        require(args[0].is_floating_point(), f"CUDA has no {name} for {args[0].dtype}")
    if name == "native_layer_norm":
        require(len({part.dtype for part in tensors_in(args)}) == 1, "a layer norm takes tensors of one precision")


def _check_devices(func, args, kwargs, on_host):
    """For an operator that has at least one tensor on the card."""
    name = func._opname
    if not on_host:
        return
    if name == "copy_":
        target, source, *non_blocking = args
        if not (is_on_card(target) and any(non_blocking) and is_pinned(source)):
            wait("a copy between the host and the card")
    elif name in _INDEXING and is_on_card(args[0]) and all(is_on_card(v) or not v.dim() for v in tensors_in(args[2:])):
        if not all(map(is_on_card, tensors_in(args[1]))):
            wait("an index on the host")
    else:
        takes_numbers = torch.Tag.pointwise in func.tags or name in _TAKING_NUMBERS or name.startswith("_foreach")
        written = tensors_in(args[0] if name.endswith("_") else kwargs.get("out"))
        require(
            takes_numbers and not any(tensor.dim() for tensor in on_host) and all(map(is_on_card, written)),
            f"expected all tensors to be on the same device, but {func} was given {CARD} and a tensor of the shape "
            f"{list(on_host[0].shape)} on the host",
        )
