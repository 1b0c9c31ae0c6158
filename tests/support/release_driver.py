"""Stores one of everything. It is run with the code of each earlier release, so it may use only what they all had."""

import gc
import json
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

STOP_IN_STEP = {"chain": 6}  # in its second stage; any other stops in step 2


def stopped(words, number):
    step, calls = Engine.step, iter(range(1, 100))

    def signalled(*arguments):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGUSR1)
        return step(*arguments)

    Engine.step = signalled
    with suppress(SystemExit):
        main(words)
    Engine.step = step


if __name__ == "__main__":
    gc.set_threshold(700, 10, 1000)  # collecting garbage is slow among the libraries' objects
    moved = Path("mrc_ds/training/zero").is_dir()
    Engine = import_module(f"mrc_ds.training{'.zero' * moved}.engine").Engine
    from mrc_ds.cli import main

    assert Path(sys.modules["mrc_ds"].__file__).parent.parent == Path.cwd()
    gc.freeze()  # and each run does so itself
    plan = json.loads(sys.argv[1])
    for words in plan["whole"]:
        main(words)
    for words in plan["half"]:
        stopped(words, STOP_IN_STEP.get(words[0], 2))
    gc.freeze()  # as does Python when it exits
