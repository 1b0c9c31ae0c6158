"""Installs the stand-in: what `Tensor`, `torch.cuda` and `torch.distributed` answer on a machine with two cards."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # it lists torch's functions as it loads, so it must see them before they are replaced
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor

from mrc_ds.ops import pooling
from tests.support.card import graphs, kernels
from tests.support.card.rules import Functions, Operators, watching
from tests.support.card.state import (
    CARD,
    HOST,
    Plain,
    capability,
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
    wait,
)

MEMORY = 80 << 30
_COLLECTIVES = "all_reduce", "broadcast", "reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor"


def install():
    """For the rest of this process. Call it before DeepSpeed is imported, which chooses its accelerator then."""
    _patch_tensors()
    _patch_cuda()
    _patch_nccl()
    _watch_everywhere()
    pooling.run_kernel = kernels.pool


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if is_meta(tensor) or (device is not None and device.type == "meta"):
        return Plain.to(tensor, *args, copy=copy, **kwargs)
    on_card = is_on_card(tensor) if device is None else device.type == "cuda"
    require(not on_card or device is None or device.index in (None, CARD.index), f"this rank has {CARD}, not {device}")
    if on_card == is_on_card(tensor):
        return Plain.to(tensor, dtype or tensor.dtype, copy=copy)
    return marked(torch.empty_like(tensor, dtype=dtype), on_card).copy_(tensor, non_blocking)


def _numpy(tensor, force=False):
    if is_on_card(tensor) and not force:
        raise TypeError(f"can't convert {CARD} device type tensor to numpy. Use Tensor.cpu() first.")
    return Plain.numpy(_to(tensor, HOST), force=force)


def _tolist(tensor):
    if is_on_card(tensor):
        wait("tolist")
    return Plain.tolist(tensor)


def _pin_memory(tensor, device=None):
    require(not is_on_card(tensor), "only a tensor on the host can be pinned")
    pinned = tensor.clone()
    memory_of(pinned).pinned = True
    return pinned


def _restore_to_card(storage, place):
    if names_card(place):
        storage.on_card = True
        return storage
    return None


def _patch_tensors():
    Tensor.device = property(lambda tensor: CARD if is_on_card(tensor) else Plain.device.__get__(tensor))
    Tensor.is_cuda, Tensor.is_cpu = property(is_on_card), property(lambda tensor: tensor.device == HOST)
    Tensor.to, Tensor.numpy, Tensor.tolist, Tensor.pin_memory = _to, _numpy, _tolist, _pin_memory
    Tensor.cpu = lambda tensor: _to(tensor, HOST)
    Tensor.cuda = lambda tensor, *_, **__: _to(tensor, CARD)
    Tensor.is_pinned = lambda tensor, *_: is_pinned(tensor)
    Tensor.record_stream = _answering(None)
    # A saved tensor remembers its card, and is loaded onto one again.
    torch.serialization.register_package(
        0, lambda storage: str(CARD) if getattr(storage, "on_card", False) else None, _restore_to_card
    )


def _answering(answer):
    return lambda *_, **__: answer


class _Idle(nullcontext):
    """A stream, an event, or a device's context. None has anything to do, as all work is done at once."""

    def __init__(self, *_, **__):
        super().__init__(self)

    wait_stream = wait_event = record = record_event = wait = _answering(None)
    query, elapsed_time = _answering(True), _answering(1.0)

    def synchronize(self):
        wait("synchronize")


def _properties(*_):
    major, minor = capability()
    return SimpleNamespace(name="Stand-in", major=major, minor=minor, total_memory=MEMORY, uuid=CARD.index)


def _patch_cuda():
    answers = {
        "is_available": True,
        "device_count": 2,
        "current_device": CARD.index,
        "get_device_name": "Stand-in",
        "get_arch_list": ["sm_75", "sm_80", "sm_90"],
        "mem_get_info": (MEMORY, MEMORY),
        "memory_stats": {},
        **dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"], 0),
        **dict.fromkeys(["_lazy_init", "init", "set_device", "empty_cache", "reset_peak_memory_stats"]),
        **dict.fromkeys(["manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state", "graph_pool_handle"]),
        **dict.fromkeys(["current_stream", "default_stream"], _Idle()),
    }
    cuda = torch.cuda
    vars(cuda).update({name: _answering(answer) for name, answer in answers.items()})
    cuda.get_device_properties, cuda.get_device_capability = _properties, lambda *_: capability()
    cuda.is_bf16_supported = lambda including_emulation=True: including_emulation or capability() >= (8, 0)
    cuda.Stream = cuda.Event = cuda.stream = cuda.device = _Idle
    cuda.CUDAGraph, cuda.graph = graphs.Graph, graphs.capturing
    cuda.is_current_stream_capturing = lambda: now.tape is not None
    cuda.synchronize = lambda *_: wait("synchronize")
    cuda.nvtx.range_push = cuda.nvtx.range_pop = _answering(None)
    cuda.nccl.version = _answering((2, 28, 9))
    torch.compile = _compile_without_triton


def _compile_without_triton(function=None, **_):
    """As on a card for which there is no Triton, compiling fails on the first call."""

    def compiled(*args, **kwargs):
        if torch._dynamo.eval_frame._stance.stance != "force_eager":
            raise torch._dynamo.exc.TorchDynamoException("the stand-in card has no Triton")
        return function(*args, **kwargs)

    return compiled if function else _compile_without_triton


def _patch_nccl():
    """gloo does the work, but a group that was asked for as NCCL's takes only tensors on the card."""
    init_process_group, new_group, host_groups = dist.init_process_group, dist.new_group, []

    def new_gloo_group(*args, backend=None, **options):
        group = new_group(*args, backend="gloo", **options)
        if backend == "gloo":
            host_groups.append(group)
        return group

    def guarded(collective):
        def run(*args, **kwargs):
            between_hosts = any(value is group for value in (*args, *kwargs.values()) for group in host_groups)
            with during(in_nccl=not between_hosts):
                return collective(*args, **kwargs)

        return run

    dist.init_process_group = lambda backend, **options: init_process_group("gloo", **options)
    dist.new_group = new_gloo_group
    dist.get_backend = lambda group=None: "gloo" if group in host_groups else "nccl"
    vars(dist).update({name: guarded(getattr(dist, name)) for name in _COLLECTIVES})


def _watch_everywhere():
    run_thread, run_backward = threading.Thread._bootstrap_inner, torch.autograd._engine_run_backward

    def watched_thread(thread):
        with watching():
            run_thread(thread)

    def watched_backward(*args, **kwargs):
        """`Functions` is switched off in here, and hooks and recomputed layers are Python that needs it."""
        with Functions(), during(makes_on_card=any(map(is_on_card, tensors_in(args[0])))):
            return run_backward(*args, **kwargs)

    threading.Thread._bootstrap_inner = watched_thread
    torch.autograd._engine_run_backward = watched_backward
    Functions().__enter__()
    Operators().__enter__()
