"""SIGTERM, SIGUSR1 and Ctrl-C. Where there is work to save, they only set a flag. Elsewhere they end a job at once."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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


def _end(signum: int, _frame: FrameType | None) -> None:
    """An exception would not do: a download's threads, waiting for a silent server, would hold the process up."""
    if ranks.is_main():
        os.write(2, f"mrc-ds: {Interrupted(signum)}\n".encode())
    os._exit(128 + signum)


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None], *signums: int) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {signum: signal.signal(signum, handler) for signum in signums if on_main_thread}
    try:
        yield
    finally:
        for signum, earlier in before.items():
            signal.signal(signum, earlier)


def ending_at_once() -> AbstractContextManager[None]:
    """For a command. All that it writes outside `deferred` survives a kill."""
    return _handled_by(_end, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def deferred() -> Iterator[None]:
    """Turns the signals into the flag while the block runs. One that it has not acted on is delivered after it."""
    global _received
    if signal.getsignal(signal.SIGTERM) is _note:  # blocks may nest
        yield
        return
    try:
        with _handled_by(_note, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            yield
    finally:
        signum, _received = _received, 0
    if signum:
        signal.raise_signal(signum)
