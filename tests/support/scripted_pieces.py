"""Pieces for `mrc-ds prove` that misbehave on cue, and a child that runs them without the wait for torch."""

import json
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def act(name, options):
    if name == "raises":
        raise ValueError("a | <b>")
    if name == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    checkpoint = options.scratch / "run/checkpoints/step-1"
    if name == "hangs" or (name == "long" and not checkpoint.exists()):
        checkpoint.mkdir(parents=True)
        time.sleep(3600)
    return [{"name": name, "result": "pass"}]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return SimpleNamespace if name == "Options" else super().find_class(module, name)


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as job:
        run, options = _Unpickler(job).load()
    Path(sys.argv[2]).write_text(json.dumps(run(options)))
