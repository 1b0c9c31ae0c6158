"""Runs a module in a child process that may crash or hang, and leaves nothing of it behind."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mrc_ds.system import signals


class Ending(NamedTuple):
    stopped: bool  # by us, as its time was up or this process got a signal
    cause: str  # otherwise the signal that killed it, or the last line that it wrote


def run_child(
    module: str,
    arguments: Sequence[object],
    *,
    env: Mapping[str, str],
    output: Path,
    is_late: Callable[[], bool],
    grace_seconds: float = 0,
) -> Ending:
    """All that it prints goes to `output`. With `grace_seconds` it first gets SIGTERM, on which a run saves."""
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    with output.open("wb") as file:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env, process_group=0)
    try:
        while child.poll() is None and not is_late() and not signals.received():
            time.sleep(0.1)
        if (status := child.poll()) is None and grace_seconds:
            os.killpg(child.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                child.wait(grace_seconds)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # with any workers that it has started
        with suppress(subprocess.TimeoutExpired):  # it may be stuck in the GPU's driver
            child.wait(3)
    if status is None:
        return Ending(True, "it ran out of time")
    last_line = [f"status {status}", *output.read_text(errors="replace").strip().splitlines()][-1]
    return Ending(False, str(signal.strsignal(-status) if status < 0 else last_line)[:300])
