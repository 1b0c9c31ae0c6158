"""A stand-in for a card, on the CPU: it has all four fast paths, and each can be given a fault.

Its graphs replay the recorded operators on the recorded memory, as CUDA's do. Its clock counts work and not time, so a
verdict does not depend on the machine's load. As a module, it is the child of a trial.
"""

import json
import os
import signal
import time
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mrc_ds.encoders.contract import PackedEncoder
from mrc_ds.modeling.fused import Fused
from mrc_ds.ops import attention, pooling
from mrc_ds.training.speedups import bench, fast_paths, graphs, trial

FAULTS = "MRC_TEST_FAULTS"


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        pinned = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append((func, *pinned, tree_map_only(torch.Tensor, lambda tensor: tensor.data, result)))
        return result

    def replay(self):
        with torch.no_grad():
            for func, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and new.data_ptr() != old.data_ptr():
                        old.copy_(new)


class Card:
    """`faults` gives paths one of: wrong, slow, crash, raise, hang, greedy."""

    def __init__(self, patch, **faults):
        self.faults, self.now, self.peak, self.tapes, self.replays = faults, 0.0, 1, [], 0
        patch.setenv(FAULTS, json.dumps(faults))
        patch.setattr(trial, "CHILD", __spec__.name)
        hanging = {path: 1 for path, fault in faults.items() if fault == "hang"}
        patch.setattr(trial, "LIMITS", trial.Limits(600, hanging))
        patch.setattr(fast_paths, "is_gpu", lambda device: True)
        patch.setattr(bench, "clock", lambda: self.now)
        patch.setattr(bench, "free_bytes", lambda device: 2**34)
        patch.setattr(bench, "peak_bytes", self.take_peak)
        patch.setattr(attention, "kernel_for", lambda *_: "flash")
        patch.setattr(attention, "why_not_fused", cache(attention.why_not_fused.__wrapped__))
        patch.setattr(attention, "_fused", self.attention)
        patch.setattr(pooling, "why_no_kernels", lambda device: None)
        patch.setattr(pooling, "run_kernel", self.pooling)
        patch.setattr(graphs, "capture", self.capture)
        patch.setattr(PackedEncoder, "compile_layers", lambda encoder: self.meet("compile"))
        run = Fused._run
        patch.setattr(Fused, "_run", lambda *arguments: self.spend(1) or run(*arguments))  # the host's time

    def spend(self, seconds):
        self.now += seconds

    def take_peak(self, device):
        peak, self.peak = self.peak, 1
        return peak

    def meet(self, path):
        """Acts out the path's fault. Returns the factor by which its results are off."""
        fault = self.faults.get(path)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raise":
            raise RuntimeError("an illegal memory access was encountered")
        if fault == "hang":
            time.sleep(3600)
        if fault == "greedy":
            self.peak = 2**35
        self.spend(100 * (fault == "slow"))
        return 1.1 if fault == "wrong" else 1.0

    def attention(self, backend, query, *arguments):
        """A wrong one is wrong only backward, which its check on first use cannot see."""
        factor = self.meet("attention")
        return attention._padded(query if factor == 1 else query.detach().lerp(query, factor), *arguments)

    def pooling(self, direction, source, offsets, rows):
        if direction == "forward":
            means = pooling.forward_twin(source, offsets)
            return means if self.meet("kernels") == 1 else means.roll(1, 0)
        return pooling.backward_twin(source, offsets, rows)

    def capture(self, works, device):
        """A wrong graph misses its first operators, and so does not read all of its new input."""
        missed, replays = 3 * (self.meet("graphs") != 1), []
        with torch.random.fork_rng([]):
            works[0]()
            for work in works:
                with Tape() as tape:
                    work()
                del tape.calls[:missed]
                self.tapes.append(tape)
                replays.append(lambda tape=tape: self.replay(tape))
        return replays

    def replay(self, tape):
        self.replays += 1
        now = self.now
        tape.replay()
        self.now = now + 1


if __name__ == "__main__":
    Card(pytest.MonkeyPatch(), **json.loads(os.environ[FAULTS]))
    bench.main()
