"""The rows of a table that are done. They wait on disk, so a stop loses none of them and memory holds none."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from mrc_ds.answering.extract.table import Row
from mrc_ds.system.errors import check_format
from mrc_ds.system.files import json_line, locked, real, remove, writing_to

JOURNAL_FORMAT = 1


class Journal:
    """A row is filed under a key that stands for all that it depends on, so one that is out of date is never found."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[str, int] = {}
        offset = file.seek(0)
        for line in file:
            try:
                entry = json.loads(line)
            except ValueError:  # a kill has torn it
                pass
            else:
                check_format(entry["format_version"], JOURNAL_FORMAT, file.name)
                self._offsets[entry["key"]] = offset
            offset += len(line)
        file.write(b"\n")  # ends a torn line

    def __contains__(self, key: str) -> bool:
        return key in self._offsets

    def __getitem__(self, key: str) -> Row:
        self._file.seek(self._offsets[key])
        row: Row = json.loads(self._file.readline())["row"]
        return row

    def add(self, rows: Mapping[str, Row]) -> None:
        for key, row in rows.items():
            self._offsets[key] = self._file.seek(0, os.SEEK_END)
            self._file.write(json_line({"format_version": JOURNAL_FORMAT, "key": key, "row": row}).encode())
        self._file.flush()
        os.fsync(self._file.fileno())


@contextmanager
def journal_for(table: Path) -> Iterator[Journal]:
    """In a hidden folder beside the table, which is deleted once the block has succeeded."""
    folder = real(table).with_name(f".{real(table).name[:60]}.parts")
    with writing_to(table):
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)  # the table may be private, and this holds the same answers
        with locked(folder / ".lock", busy=f"Another job is writing {table}. Wait, or choose another --output."):
            with (folder / "rows.jsonl").open("a+b") as file:
                yield Journal(file)
            remove(folder)
