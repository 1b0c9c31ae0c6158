"""CUDA graphs. A replay runs the recorded operators on the recorded memory, so Python's values are frozen in it."""

import torch
from torch.utils._pytree import tree_map_only

from tests.support.card.state import counts, during, now, tensors_in, unwatched


class Graph:
    """Stands for `torch.cuda.CUDAGraph`."""

    def replay(self):
        counts["replays"] += 1
        with unwatched(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for kernel, args, kwargs, recorded in self.tape:
                for target, value in zip(tensors_in(recorded), tensors_in(kernel(*args, **kwargs)), strict=True):
                    if target.data_ptr() != value.data_ptr():
                        target.copy_(value)


def capturing(graph, *_, **__):
    """Stands for `torch.cuda.graph`."""
    counts["graphs"] += 1
    graph.tape = []
    return during(tape=graph.tape)


def record(kernel, args, kwargs, result):
    if now.tape is not None:  # an alias keeps to its memory, even if the tensor is later given other data
        now.tape.append((kernel, *tree_map_only(torch.Tensor, torch.ops.aten.alias, (args, kwargs, result))))
