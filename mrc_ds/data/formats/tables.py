"""CSV, TSV and Parquet."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from mrc_ds.data.formats.objects import records_of
from mrc_ds.data.formats.records import Fields, Record, plain_name, unpack_cell
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.text import MAX_UNPACKED_BYTES, check_size

_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 50
_ANSWER_COLUMN = re.compile(r"(?:answers?|answertext|答案)\d+")


def find_header(text: str) -> tuple[str, int] | None:
    """The separator and the number of lines above the row that names a question and a context column."""
    for above, line in enumerate(islice(io.StringIO(text[:1_000_000], newline=""), _LINES_ABOVE_HEADER)):
        for separator in _SEPARATORS:
            names = Fields(dict.fromkeys(line.split(separator))) if len(line) < 10_000 else Fields({})
            if "question" in names and "context" in names:
                return separator, above
    return None


def csv_records(text: str, path: Path, separator: str, above: int) -> Iterator[Record]:
    (_, header), *rows = _rows(text, path, separator, above)
    names = [plain_name(name) for name in header]
    columns = Fields(dict.fromkeys(names))
    for role in ("id", "question", "context", "answer", "start"):
        if names.count(columns.name_of(role) or "?") > 1:
            raise UserError(f"{path}: two columns are called {columns.name_of(role)}. Rename one of them.")
    numbered = [name for name in names if _ANSWER_COLUMN.fullmatch(name)]
    answer = columns.name_of("answer")
    for line, cells in rows:
        if not any(cell.strip() for cell in cells) or [plain_name(cell[:100]) for cell in cells] == names:
            continue
        row: dict[str, object] = dict(zip(names, cells + [""] * len(names), strict=False))
        if answer:
            row[answer] = unpack_cell(str(row[answer]))
        (record,) = records_of(row, f"line {line}")
        if further := [row[name] for name in numbered if str(row[name]).strip()]:
            (extra,) = records_of({"answers": further}, "")
            record.answers = [found for found in record.answers or [] if found.text] + (extra.answers or [])
        if any(cell.strip() for name, cell in zip(names + [""] * len(cells), cells, strict=False) if not name):
            beyond = any(cell.strip() for cell in cells[max(i for i, name in enumerate(names) if name) + 1 :])
            if beyond:
                record.fault = f"the row has more cells than the header; quote the cells that hold {separator!r}"
        yield record


def _rows(text: str, path: Path, separator: str, above: int) -> list[tuple[int, list[str]]]:
    """Each row with the line on which it starts."""
    csv.field_size_limit(MAX_UNPACKED_BYTES - 1)
    body = re.sub(r'(?<=")[ \t]+(?=\r?$)', "", text, flags=re.MULTILINE) if separator != "\t" else text
    # A TSV file may quote as spreadsheets do, or not at all, in which case a quotation mark is only text.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if separator == "\t" else (csv.QUOTE_MINIMAL,):
        lines = islice(io.StringIO(body.rstrip("\x1a"), newline=""), above, None)
        reader = csv.reader(
            lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=separator != "\t"
        )
        rows, line = [], above + 1
        try:
            for cells in reader:
                rows.append((line, cells))
                line = above + reader.line_num + 1
        except csv.Error as error:
            fault = f"{path}, line {line}: {error}. Close each quoted cell, and double the quotation marks inside it."
        else:
            return rows
    raise UserError(fault)


def parquet_records(data: bytes, path: Path) -> Iterator[Record]:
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
            yield from records_of(row, f"row {number}")
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}") from None
