"""Long work in batches, over all ranks. Each finished batch goes to a journal, so that a kill loses none."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mrc_ds.system import ranks, signals
from mrc_ds.system.errors import Failure
from mrc_ds.system.files import json_line, read_journal, remove, writing_to
from mrc_ds.system.progress import progress

log = logging.getLogger(__name__)


def read_journals(folder: Path) -> dict[str, Any]:
    rows = (row for path in sorted(folder.glob("*.jsonl")) for row in read_journal(path))
    return {key: result for row in rows for key, result in row.items()}


def discard(folder: Path) -> None:
    """Deletes the journals, and the folder around them if nothing else is in it."""
    remove(folder)
    with suppress(OSError):
        folder.parent.rmdir()


def work_through(
    batches: Sequence[list[str]],
    work: Callable[[list[str]], dict[str, Any]],
    folder: Path,
    doing: str,
    unit: str,
    *,
    by_characters: bool = False,
) -> None:
    """`work` gives a result for each key of a batch. Keys that the journals in `folder` hold are passed over.

    With `by_characters`, the keys are texts whose work grows with their length, and the time left is reckoned so.
    """
    import torch

    done = ranks.on_main(lambda: set(read_journals(folder)))
    missing = [left for batch in batches if (left := [key for key in batch if key not in done])]
    log.info("%s: %d of %d %s are left.", doing, sum(map(len, missing)), sum(map(len, batches)), unit)

    def amount(some: Sequence[list[str]]) -> int:
        return sum(len(key) if by_characters else 1 for batch in some for key in batch)

    total = amount(batches)
    folder.mkdir(parents=True, exist_ok=True)
    with (
        signals.deferred(),
        writing_to(folder),
        (folder / f"rank-{ranks.rank()}.jsonl").open("a", encoding="utf-8") as journal,
        progress(doing, total, "characters" if by_characters else unit, total - amount(missing)) as advance,
    ):
        journal.write("\n")  # ends a line that a kill has torn
        for start in range(0, len(missing), ranks.size()):
            turn = missing[start : start + ranks.size()]
            for batch in turn[ranks.rank() : ranks.rank() + 1]:
                try:
                    journal.write(json_line(work(batch)))
                except torch.OutOfMemoryError:
                    raise Failure(f"{doing}: out of memory. Lower --batch_size; finished work is kept.") from None
                journal.flush()
                os.fsync(journal.fileno())
            signals.stop_if_asked()  # also the point at which all ranks have written this turn
            advance(amount(turn))
