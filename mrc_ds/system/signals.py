"""SIGTERM, SIGUSR1 and Ctrl-C ask long work to save and stop. The handler only sets a flag."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from mrc_ds.system import ranks
from mrc_ds.system.errors import Interrupted

_received = 0


def received() -> int:
    """The number of the signal that this rank has received, or 0."""
    return _received


def stop_if_asked() -> None:
    """Stops every rank if any has been signalled. All ranks must call it together."""
    (signum,) = ranks.largest(_received)
    if signum:
        raise Interrupted(signum)


def _note(signum: int, _frame: FrameType | None) -> None:
    global _received
    if signum == signal.SIGINT:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.write(2, b"\nStopping once the work so far is saved. Press Ctrl-C again to stop now.\n")
    _received = max(_received, signum)  # SIGTERM outranks SIGUSR1: a cancelled job must not requeue itself


@contextmanager
def deferred() -> Iterator[None]:
    """Turns the signals into the flag while the block runs. Blocks may nest."""
    global _received
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is _note:
        yield
        return
    before = {signum: signal.signal(signum, _note) for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)}
    try:
        yield
    finally:
        _received = 0
        for signum, handler in before.items():
            signal.signal(signum, handler)
