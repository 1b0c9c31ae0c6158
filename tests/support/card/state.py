"""Which card this is, which memory lies on it, and what it has counted."""

import os
import threading
import traceback
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

HOST = torch.device("cpu")
CARD = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
Plain = torch._C.TensorBase  # its methods are torch's own, whatever has been set on `Tensor`
unwatched = torch._C.DisableTorchFunction

counts = Counter()  # of waits, graphs, replays, and the calls of each kernel


class _Moment(threading.local):
    """What this thread is in the middle of."""

    makes_on_card = False  # whether a tensor that C++ makes from nothing belongs on the card
    tape = None  # the operators of the graph that is being captured
    in_nccl = False


now = _Moment()


@contextmanager
def during(**values):
    before = {name: getattr(now, name) for name in values}
    vars(now).update(values)
    try:
        yield
    finally:
        vars(now).update(before)


def capability():
    """(7, 5) is a T4, and (8, 0) an A100. It is read each time, so that a forked job can choose its own."""
    return divmod(int(os.environ["MRC_TEST_CARD"]), 10)


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def memory_of(tensor):
    """The marks are attributes of the storage, so all views of a tensor share them."""
    with unwatched():
        return Plain.untyped_storage(tensor) if tensor.layout == torch.strided else SimpleNamespace()


def is_on_card(tensor):
    return getattr(memory_of(tensor), "on_card", False)


def is_pinned(tensor):
    return getattr(memory_of(tensor), "pinned", False)


def is_meta(tensor):
    return Plain.is_meta.__get__(tensor)


def names_card(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def marked(tree, on_card=True):
    for tensor in tensors_in(tree):
        memory_of(tensor).on_card = on_card
    return tree


def require(holds, complaint):
    if not holds:
        raise RuntimeError(f"The stand-in card refuses this: {complaint}")


def wait(cause):
    """Where a host would stand still until its card has caught up."""
    require(now.tape is None, f"operation not permitted when stream is capturing ({cause})")
    callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    caller = next(file for file in callers if "/torch/" not in file and "/support/card/" not in file)
    counts["waits"] += 1
    counts["DeepSpeed's waits"] += "/deepspeed/" in caller
