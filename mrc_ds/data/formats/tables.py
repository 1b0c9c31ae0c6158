"""CSV, TSV and Parquet."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from mrc_ds.data.formats.columns import Columns
from mrc_ds.data.formats.objects import records_of, row_record
from mrc_ds.data.formats.records import Fields, Record, plain_name
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.text import MAX_UNPACKED_BYTES, check_size

LINES_ABOVE_HEADER = 50
ESCAPED_COLUMNS = (
    "apostrophe_added_to"  # the column in which `convert` lists the cells that it kept from being formulas
)
_SEPARATORS = ",\t;|"
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)?")

Row = tuple[str, list[Any]]  # its place, and its cells


def is_header(cells: Sequence[Any], columns: Columns) -> bool:
    fields = columns.renamed(Fields(dict.fromkeys(cells)))
    return fields.has_texts() or (not columns.needs_passages and "question" in fields)


class _Lines:
    """A text's lines. A spreadsheet may save millions of empty rows, so those are passed over at one stroke."""

    def __init__(self, text: str, separators: str, position: int = 0) -> None:
        self.text, self.position = text, position
        self._blanks = re.compile(rf"[\s{separators}]*")
        self._counted, self._number = 0, 1

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        start, self.position = self.position, self._end_of(_LINE)
        if start == self.position:
            raise StopIteration
        return self.text[start : self.position]

    def _end_of(self, pattern: re.Pattern[str]) -> int:
        return match.end() if (match := pattern.match(self.text, self.position)) else self.position

    def skip_empty(self) -> int:
        """Goes on to the next line that holds anything, and returns its number. Call it only between rows."""
        text, end = self.text, self._end_of(self._blanks)
        self.position = max(self.position, *(text.rfind(mark, self.position, end) + 1 for mark in "\r\n"))
        feeds, returns, both = (text.count(mark, self._counted, self.position) for mark in ("\n", "\r", "\r\n"))
        self._counted, self._number = self.position, self._number + feeds + returns - both
        return self._number

    def filled(self) -> Iterator[tuple[int, int, str]]:
        """The number, the position and the text of each line that holds anything."""
        while (number := self.skip_empty()) and self.position < len(self.text):
            yield number, self.position, next(self)


def _splits(line: str, separators: str = _SEPARATORS) -> list[tuple[str, list[str]]]:
    """The line's cells by each separator, with the one that gives the most first."""
    fitting = (own for own in separators if len(line) - line.count(own) < 10_000)
    splits = [(own, next(csv.reader([line], delimiter=own, skipinitialspace=True), [])) for own in fitting]
    return sorted(splits, key=lambda split: -len(split[1]))


def find_header(lines: Sequence[str], fits: Callable[[list[str]], bool], usual: str = "") -> tuple[int, str] | None:
    """The place of the first line whose cells fit, and its separator. A header of one cell gets the `usual` one."""
    splits = ((place, *split) for place, line in enumerate(lines) for split in _splits(line, usual + _SEPARATORS))
    return next(((place, separator) for place, separator, cells in splits if fits(cells)), None)


def csv_records(text: str, path: Path, columns: Columns) -> Iterator[Record]:
    top = list(islice(_Lines(text, _SEPARATORS).filled(), LINES_ABOVE_HEADER))
    if found := find_header([line for _, _, line in top], lambda cells: is_header(cells, columns)):
        place, separator = found
        return table_records(_rows(text, path, separator, top[place][1]), path, columns, separator)
    if json_line := next((n for n, _, line in top if re.match(r'\s*(\[?\s*\{\s*("|$)|\[\s*$)', line)), 0):
        raise UserError(
            f"{path} is not valid JSON: it starts with {text.lstrip()[:40]!r}. Delete what is above line {json_line}."
        )
    names = next((cells for _, _, line in top for _, cells in _splits(line) if len(cells) > 1), [])
    raise UserError(
        f"{path} is neither valid JSON nor a table whose header names a question and a context column. "
        + ("" if names else f"It starts with {text.lstrip()[:60]!r}. ")
        + columns.advice(names)
    )


def table_records(rows: list[Row], path: Path, columns: Columns, separator: str = "") -> Iterator[Record]:
    """The first row is the header, and none is empty."""
    header = rows[0][1]
    names = [plain_name(name) for name in header]
    fields = columns.renamed(Fields(dict(zip(names, names, strict=True))))
    for role in ("id", "question", "context", "answer", "start"):
        if names.count(fields[role]) > 1:
            raise UserError(f"{path}: two columns are called {fields[role]}. Rename one of them.")
    named = [(number, name) for number, name in enumerate(header) if names[number]]
    width = named[-1][0] + 1
    for place, cells in rows[1:]:
        row = {name: cells[number] if number < len(cells) else "" for number, name in named}
        if all(plain_name(str(cell)[:100]) == plain_name(name) for name, cell in row.items()):
            continue  # the header again, where tables were pasted together
        for name in str(row.get(ESCAPED_COLUMNS, "")).split():
            if name in row:
                row[name] = str(row[name]).removeprefix("'")
        record = row_record(row, place, columns)
        if any(str(cell).strip() for cell in cells[width:]):
            record.fault = f"the row has more cells than the header; quote the cells that hold {separator!r}"
        yield record


def _rows(text: str, path: Path, separator: str, start: int) -> list[Row]:
    """From the header on, which begins at `start`."""
    csv.field_size_limit(MAX_UNPACKED_BYTES - 1)
    text = text.rstrip("\x1a")
    try:
        return _split(_Lines(text, separator, start), path, separator, csv.QUOTE_MINIMAL)
    except UserError:
        if separator == "\t":  # many programs never quote in TSV, and a quotation mark is then only text
            return _split(_Lines(text, separator, start), path, separator, csv.QUOTE_NONE)
        trimmed = re.sub(r'(?<=")[ \t]++(?=\r?$)', "", text[start:], flags=re.MULTILINE)  # after a line's last cell
        return _split(_Lines(text[:start] + trimmed, separator, start), path, separator, csv.QUOTE_MINIMAL)


def _split(lines: _Lines, path: Path, separator: str, quoting: Any) -> list[Row]:
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=separator != "\t")
    rows, line = [], lines.skip_empty()
    try:
        for cells in reader:
            while cells and not cells[-1]:  # one coloured cell in a far column gives every row thousands of these
                cells.pop()
            if any(map(str.strip, cells)):
                rows.append((f"line {line}", cells))
            line = lines.skip_empty()
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. Close each quoted cell, and double the quotation marks inside it."
        ) from None
    return rows


def parquet_records(data: bytes, path: Path, columns: Columns) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_size(path, sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
        size = 0
        for batch in file.iter_batches(batch_size=64):  # a repeated value is stored once, so measure before keeping
            size += batch.nbytes
            check_size(path, size)
        first = 1
        for batch in file.iter_batches(batch_size=1024):
            if any(column.null_count < len(batch) for column in batch.columns):
                for number, row in enumerate(batch.to_pylist(), first):
                    yield from records_of(row, f"row {number}", columns)
            first += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}") from None
