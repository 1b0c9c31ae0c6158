"""Long work that resumes. Each finished batch goes to a journal on the disk, so that a kill loses none."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from mrc_ds.system import ranks, signals
from mrc_ds.system.errors import check_format
from mrc_ds.system.files import json_line, locked, real, remove, writing_to
from mrc_ds.system.progress import progress

log = logging.getLogger(__name__)

JOURNAL_FORMAT = 1


class Journal(Mapping[str, Any]):
    """Results by a key that stands for all that they depend on, so that one which is out of date is never found.

    Memory holds only where each lies. It is for one process, which must hold a lock on the work.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._places: dict[str, tuple[Path, int]] = {}
        for path in sorted(folder.glob("*.jsonl")):
            with path.open("rb") as file:
                offset = 0
                for line in file:
                    self._places |= dict.fromkeys(_results_in(line, path), (path, offset))
                    offset += len(line)

    def __getitem__(self, key: str) -> Any:
        path, offset = self._places[key]
        with path.open("rb") as file:
            file.seek(offset)
            return _results_in(file.readline(), path)[key]

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def add(self, results: Mapping[str, Any]) -> None:
        path = self.folder / "rows.jsonl"
        with writing_to(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(b"\n")  # ends a line that a kill has torn
                for key, result in results.items():
                    self._places[key] = path, file.tell()
                    file.write(json_line({"format_version": JOURNAL_FORMAT, "key": key, "row": result}).encode())
                file.flush()
                os.fsync(file.fileno())


def discard(folder: Path) -> None:
    """A journal's folder, and the one around it if that is for journals and holds no other."""
    remove(folder)
    if folder.parent.suffix == ".parts":
        with suppress(OSError):
            folder.parent.rmdir()


def _results_in(line: bytes, path: Path) -> dict[str, Any]:
    try:
        entry: dict[str, Any] = json.loads(line)
    except ValueError:  # a kill has torn it
        return {}
    if path.name.startswith("rank-"):  # a stopped `translate` or `align` of an earlier release: a batch on each line
        return entry
    check_format(entry["format_version"], JOURNAL_FORMAT, path)
    return {entry["key"]: entry["row"]}


def folder_beside(output: Path) -> Path:
    """The hidden one for its journal."""
    return real(output).with_name(f".{real(output).name[:60]}.parts")


@contextmanager
def held(folder: Path, output: Path) -> Iterator[None]:
    with writing_to(output):
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)  # the output may be private, and this holds the same
        with locked(folder / ".lock", busy=f"Another job is writing {output}. Wait, or choose another --output."):
            yield


@contextmanager
def journal_for(output: Path) -> Iterator[Journal]:
    """For the work of one process. It goes once the block has succeeded."""
    with held(folder := folder_beside(output), output):
        yield Journal(folder)
        discard(folder)


def work_through(
    batches: Sequence[list[str]],
    work: Callable[[list[str]], dict[str, Any]],
    folder: Path,
    doing: str,
    unit: str,
    size_of: Callable[[str], int] = lambda key: 1,
) -> Journal:
    """On all ranks together. `work` gives a result for each key of a batch that the journal in `folder` lacks.

    Only rank 0 needs to see the folder, and only its journal is the whole one. `size_of` counts a key's work in `unit`.
    """
    journal = Journal(folder)
    missing = ranks.on_main(lambda: [left for batch in batches if (left := [k for k in batch if k not in journal])])

    def size(some: Sequence[list[str]]) -> int:
        return sum(size_of(key) for batch in some for key in batch)

    def own_share(turn: Sequence[list[str]]) -> dict[str, Any]:
        return work(turn[ranks.rank()]) if ranks.rank() < len(turn) else {}

    log.info("%s: %d of %d %s are left.", doing, size(missing), size(batches), unit)
    with signals.deferred(), progress(doing, size(batches), unit, size(batches) - size(missing)) as advance:
        for start in range(0, len(missing), ranks.size()):
            turn = missing[start : start + ranks.size()]
            results = {key: result for share in ranks.on_all(partial(own_share, turn)) for key, result in share.items()}
            ranks.on_main(partial(journal.add, results), may_take_long=False)
            signals.stop_if_asked()
            advance(size(turn))
    return journal
