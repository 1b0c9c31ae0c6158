"""Logs and progress: to standard error, from rank 0."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mrc_ds.system import ranks

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30


def printable(text: str) -> str:
    """Users' text must not drive a terminal, so control characters are shown as JSON would write them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)


class _Handler(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if ranks.is_main():
            label = "warning: " if record.levelno >= logging.WARNING else ""
            tqdm.write(f"[{time.strftime('%H:%M:%S')}] {label}{printable(record.getMessage())}", file=sys.stderr)


def show_logs() -> None:
    """Shows our log, unless the program that called us has set up logging of its own."""
    ours = logging.getLogger("mrc_ds")
    if not ours.hasHandlers():
        ours.addHandler(_Handler())
        ours.setLevel(logging.INFO)
        ours.propagate = False
    if not bars_shown():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


@contextmanager
def quietly() -> Iterator[None]:
    """For work whose messages are given at another time, such as a second reading of the same files."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def bars_shown() -> bool:
    return ranks.is_main() and sys.stderr.isatty()


@contextmanager
def progress(label: str, total: int | None, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields `advance(n)`: a bar on a terminal, a plain line now and then in a file."""
    from tqdm import tqdm

    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        bar.update(amount)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %d of %s %s", label, done, total or "?", unit)

    with tqdm(desc=label, total=total, initial=done, unit=f" {unit}", leave=False, disable=not bars_shown()) as bar:
        yield advance
