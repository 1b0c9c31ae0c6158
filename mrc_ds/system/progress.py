"""How far long work has come, and how long the rest will take."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from mrc_ds.system.logs import bars_shown

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30
Listener = Callable[[str | None], None]  # is given each line of progress, and None when that work has ended
_listener: ContextVar[Listener] = ContextVar("listener", default=lambda line: None)


def as_clock(seconds: float) -> str:
    """As Slurm writes a time limit, such as 1:05:30."""
    return str(timedelta(seconds=round(seconds)))


class Pace:
    """The speed of work since this was made, when so much was `done`. An earlier job's share does not count."""

    def __init__(self, total: int, done: int) -> None:
        self._total, self._first, self._start = total, done, time.monotonic()

    def seconds_left(self, done: int) -> float | None:
        if done <= self._first:
            return None
        return (time.monotonic() - self._start) * (self._total - done) / (done - self._first)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def progress(label: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields `advance(n)`: a bar on a terminal, a plain line now and then in a file."""
    from tqdm import tqdm

    pace, last_line = Pace(total, done), time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        bar.update(amount)
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES and (left := pace.seconds_left(done)) is not None:
            line, last_line = f"{label}: {done} of {total} {unit}, about {as_clock(left)} left.", time.monotonic()
            _listener.get()(line)
            if bar.disable:
                log.info("%s", line)

    try:
        with tqdm(desc=label, total=total, initial=done, unit=f" {unit}", leave=False, disable=not bars_shown()) as bar:
            yield advance
    finally:
        _listener.get()(None)
