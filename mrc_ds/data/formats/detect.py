"""Tells a file's format by its content."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mrc_ds.data.formats import tables
from mrc_ds.data.formats.columns import Columns
from mrc_ds.data.formats.json_text import json_values
from mrc_ds.data.formats.objects import records_of
from mrc_ds.data.formats.records import Record
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.text import decode, read_bytes

CORPUS_FORMAT = 1  # of the files that `mrc-ds translate` and `mrc-ds align` write


def file_records(path: Path, encoding: str | None, columns: Columns) -> Iterator[Record]:
    data = read_bytes(path)
    if data.startswith(b"PAR1"):
        yield from tables.parquet_records(data, path, columns)
        return
    if data.startswith(b"PK\x03\x04"):
        from mrc_ds.data.formats.workbooks import workbook_records  # it imports openpyxl, which takes its time

        yield from workbook_records(data, path, columns)
        return
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise UserError(f"{path} is an old workbook, or one with a password. Save the sheet as CSV or plain .xlsx.")
    text = decode(data, path, encoding)
    del data
    if re.match(r'\s*(\{\s*(["\'}]|$)|\[\s*([\[\]{"]|$))', text):
        for place, value in json_values(text, path):
            records = list(records_of(value, place, columns))
            translation = _translation_record(value, records, path)
            for record in records:
                record.translation = translation
                yield record
    elif text.strip():
        yield from tables.csv_records(text, path, columns)


def _translation_record(value: Any, records: list[Record], path: Path) -> dict[str, Any] | None:
    """How a parallel corpus was made. None for any other value, and for one that stores no digest of its original."""
    if (
        not isinstance(value, dict)
        or "format_version" not in value
        or value.keys().isdisjoint(("translation", "alignment"))
    ):
        return None
    check_format(value["format_version"], CORPUS_FORMAT, path)
    has_digests = any(record.original for record in records)
    record = value.get("translation") or (value.get("alignment") if has_digests else None)
    return record if isinstance(record, dict) and "data" in record else None
