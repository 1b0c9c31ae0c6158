"""Tells a file's format by its content."""

import re
from collections.abc import Iterator
from pathlib import Path

from mrc_ds.data.formats import tables
from mrc_ds.data.formats.json_text import json_values
from mrc_ds.data.formats.objects import records_of
from mrc_ds.data.formats.records import Record
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.text import decode, read_bytes

CORPUS_FORMAT = 1  # of the files that `mrc-ds translate` writes


def file_records(path: Path, encoding: str | None) -> Iterator[Record]:
    data = read_bytes(path)
    if data.startswith(b"PAR1"):
        yield from tables.parquet_records(data, path)
        return
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or a zip archive. Save the sheet as CSV, or unpack the archive.")
    text = decode(data, path, encoding)
    del data
    if re.match(r'\s*(\{\s*(["\'}]|$)|\[\s*([\[\]{"]|$))', text):
        for place, value in json_values(text, path):
            if isinstance(value, dict) and "translation" in value and "format_version" in value:
                check_format(value["format_version"], CORPUS_FORMAT, path)
            yield from records_of(value, place)
    elif header := tables.find_header(text):
        yield from tables.csv_records(text, path, *header)
    elif text.strip():
        raise UserError(
            f"{path} is neither valid JSON nor a table whose header names a question and a context column. "
            f"It starts with {text.lstrip()[:60]!r}."
        )
