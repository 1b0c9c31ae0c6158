"""CSV, TSV and Parquet."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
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

Row = tuple[str, list[Any]]  # its place, and its cells


def is_header(cells: Sequence[Any], columns: Columns) -> bool:
    return columns.renamed(Fields(dict.fromkeys(cells))).has_texts()


def csv_records(text: str, path: Path, columns: Columns) -> Iterator[Record]:
    lines = list(islice(io.StringIO(text[:1_000_000], newline=""), LINES_ABOVE_HEADER))
    splits = [
        (above, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for above, line in enumerate(lines)
        for separator in _SEPARATORS
        if len(line) < 10_000
    ]
    for above, separator, cells in splits:
        if is_header(cells, columns):
            return table_records(_rows(text, path, separator, above), path, columns, separator)
    if json_line := next((n for n, line in enumerate(lines, 1) if re.match(r'\s*(\[?\s*\{\s*("|$)|\[\s*$)', line)), 0):
        raise UserError(
            f"{path} is not valid JSON: it starts with {text.lstrip()[:40]!r}. Delete what is above line {json_line}."
        )
    first = next((above for above, _, cells in splits if len(cells) > 1), None)
    names = max((cells for above, _, cells in splits if above == first), key=len, default=[])
    raise UserError(
        f"{path} is neither valid JSON nor a table whose header names a question and a context column. "
        + ("" if names else f"It starts with {text.lstrip()[:60]!r}. ")
        + columns.advice(names)
    )


def table_records(rows: list[Row], path: Path, columns: Columns, separator: str = "") -> Iterator[Record]:
    """The first row is the header."""
    header = rows[0][1]
    names = [plain_name(name) for name in header]
    fields = columns.renamed(Fields(dict(zip(names, names, strict=True))))
    for role in ("id", "question", "context", "answer", "start"):
        if names.count(fields[role]) > 1:
            raise UserError(f"{path}: two columns are called {fields[role]}. Rename one of them.")
    width = max(number for number, name in enumerate(names, 1) if name)
    for place, cells in rows[1:]:
        texts = [str(cell).strip() for cell in cells]
        if not any(texts) or all(
            plain_name(text[:100]) == name for text, name in zip(texts + [""] * width, names, strict=False)
        ):
            continue
        row = dict(zip(header, cells + [""] * len(header), strict=False))
        for name in str(row.get(ESCAPED_COLUMNS, "")).split():
            if name in row:
                row[name] = str(row[name]).removeprefix("'")
        record = row_record(row, place, columns)
        if any(texts[width:]):
            record.fault = f"the row has more cells than the header; quote the cells that hold {separator!r}"
        yield record


def _rows(text: str, path: Path, separator: str, above: int) -> list[Row]:
    csv.field_size_limit(MAX_UNPACKED_BYTES - 1)
    text = text.rstrip("\x1a")
    try:
        return _split(text, path, separator, above, csv.QUOTE_MINIMAL)
    except UserError:
        if separator == "\t":  # many programs never quote in TSV, and a quotation mark is then only text
            return _split(text, path, separator, above, csv.QUOTE_NONE)
        trimmed = re.sub(r'(?<=")[ \t]++(?=\r?$)', "", text, flags=re.MULTILINE)  # blanks after a line's last cell
        return _split(trimmed, path, separator, above, csv.QUOTE_MINIMAL)


def _split(text: str, path: Path, separator: str, above: int, quoting: Any) -> list[Row]:
    lines = islice(io.StringIO(text, newline=""), above, None)
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=separator != "\t")
    rows, line = [], above + 1
    try:
        for cells in reader:
            rows.append((f"line {line}", cells))
            line = above + reader.line_num + 1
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
        rows = (row for batch in file.iter_batches(batch_size=1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield from records_of(row, f"row {number}", columns)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}") from None
