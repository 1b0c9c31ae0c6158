"""Logs: to standard error, from rank 0."""

import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mrc_ds.system import ranks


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
