"""What two ranks run in `test_verdicts.py`: several runs on the stand-in card, with a faulty set of fast paths."""

import json
import logging
import os
import signal
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

from mrc_ds import Settings, fit
from mrc_ds.system import ranks
from mrc_ds.system.errors import Interrupted
from mrc_ds.training.speedups import verdicts
from mrc_ds.training.zero.engine import Engine
from tests.support.card import Card


def run(folder, name, settings, *, long=True, stop_at=None, cache="cache"):
    """Each rank has a cache of its own, as on nodes that share none, and writes what it logged and replayed."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("mrc_ds").addHandler(handler)
    with pytest.MonkeyPatch.context() as patch, suppress(Interrupted):
        patch.setattr(verdicts, "cache_root", lambda: folder / f"{cache}.{ranks.rank()}")
        card, step, steps = Card(patch, attention="wrong", kernels="slow", compile="hang"), Engine.step, []

        def counted(*arguments):
            steps.append(None)
            if len(steps) == stop_at:
                os.kill(os.getpid(), signal.SIGUSR1)
            return step(*arguments)

        patch.setattr(Engine, "step", counted)
        with verdicts.as_for_a_long_job() if long else nullcontext():
            fit(Settings(**settings))
    logging.getLogger("mrc_ds").removeHandler(handler)
    (folder / f"{name}.{ranks.rank()}.json").write_text(json.dumps({"log": "\n".join(lines), "replays": card.replays}))


if __name__ == "__main__":
    plan = Path(sys.argv[-1])
    logging.getLogger("mrc_ds").setLevel(logging.INFO)
    for name, job in json.loads(plan.read_text()).items():
        run(plan.parent, name, **job)
