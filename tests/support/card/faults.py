"""Gives the stand-in's fast paths faults, and the trial a clock that counts work, so that no verdict depends on load.

A path may be `wrong`, `slow` or `greedy`, or may `crash`, `raise` or `hang`. The stand-in has no Triton, so compiling
does nothing but meet its fault. As a module, this is the child of a trial.
"""

import json
import os
import signal
import time

from mrc_ds.encoders.contract import PackedEncoder
from mrc_ds.modeling.fused import Fused
from mrc_ds.ops import pooling
from mrc_ds.training.speedups import bench, graphs, trial
from tests.support.card.graphs import Graph
from tests.support.card.kernels import KERNELS
from tests.support.card.runtime import MEMORY


class _Faults:
    def __init__(self, by_path):
        self.by_path, self.seconds, self.peak = by_path, 0.0, 1

    def meet(self, path):
        """Acts out the path's fault. True if its results are to be wrong."""
        fault = self.by_path.get(path)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raise":
            raise RuntimeError("an illegal memory access was encountered")
        if fault == "hang":
            time.sleep(3600)
        if fault == "greedy":
            self.peak = 2 * MEMORY
        self.seconds += 100 * (fault == "slow")
        return fault == "wrong"

    def take_peak(self, device):
        peak, self.peak = self.peak, 1
        return peak

    def attention_backward(self, kernel, *args, **kwargs):
        """A wrong one is wrong only backward, which its check on first use cannot see."""
        of_query, *rest = kernel(*args, **kwargs)
        return of_query * 1.1 if self.meet("attention") else of_query, *rest

    def pool(self, kernel, direction, source, *layout):
        """A wrong one is right at the width at which it is checked on first use."""
        result = kernel(direction, source, *layout)
        return result.roll(1, 0) if source.shape[1] != 264 and self.meet("kernels") else result

    def capture(self, capture, works, device):
        """A wrong graph lacks its first operators, and so does not read all of its new input."""
        is_wrong, replays = self.meet("graphs"), capture(works, device)
        for replay in replays if is_wrong else ():
            del replay.__self__.tape[:3]
        return replays

    def launch(self, work, *args):
        """A second passes whenever the host starts a layer, or a whole graph."""
        self.seconds += 1
        return work(*args)


def _wrap(home, name, wrapper):
    original = home[name] if isinstance(home, dict) else getattr(home, name)

    def wrapped(*args, **kwargs):
        return wrapper(original, *args, **kwargs)

    home.update({name: wrapped}) if isinstance(home, dict) else setattr(home, name, wrapped)


def give(by_path):
    """For the rest of this process, and for the trials that it starts."""
    os.environ["MRC_TEST_FAULTS"] = json.dumps(by_path)
    faults = _Faults(by_path)
    trial.CHILD = __spec__.name
    trial.LIMITS = trial.Limits(600, {path: 1 for path, fault in by_path.items() if fault == "hang"})
    bench.clock, bench.peak_bytes = lambda: faults.seconds, faults.take_peak
    PackedEncoder.compile_layers = lambda encoder: faults.meet("compile")
    _wrap(KERNELS, "_flash_attention_backward", faults.attention_backward)
    _wrap(KERNELS, "_efficient_attention_backward", faults.attention_backward)
    _wrap(pooling, "run_kernel", faults.pool)
    _wrap(graphs, "capture", faults.capture)
    _wrap(Fused, "_run", faults.launch)
    _wrap(Graph, "replay", faults.launch)


if __name__ == "__main__":
    give(json.loads(os.environ["MRC_TEST_FAULTS"]))
    bench.main()
