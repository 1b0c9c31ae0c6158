"""Excel's .xlsx."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mrc_ds.data.formats.columns import Columns
from mrc_ds.data.formats.records import Record
from mrc_ds.data.formats.tables import LINES_ABOVE_HEADER, is_header, table_records
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.text import check_size


def workbook_records(data: bytes, path: Path, columns: Columns) -> Iterator[Record]:
    sheets = [sheet for sheet in _open(data, path, results=True).worksheets if sheet.sheet_state == "visible"]
    tops = {sheet: list(sheet.iter_rows(max_row=LINES_ABOVE_HEADER, values_only=True)) for sheet in sheets}
    headers = {
        sheet: number
        for sheet, rows in tops.items()
        if (number := next((number for number, row in enumerate(rows, 1) if is_header(row, columns)), None))
    }
    if not headers:
        filled = [[cell for cell in row if cell is not None] for top in tops.values() for row in top]
        widest = max([[], *filled], key=len)
        advice = columns.advice(widest)
        raise UserError(f"{path} has no sheet whose header names a question and a context column. {advice}")
    if len(headers) > 1:
        names = ", ".join(sheet.title for sheet in headers)
        raise UserError(f"{path} has questions on several sheets ({names}). Save each as a file of its own.")
    ((sheet, first),) = headers.items()
    width = max(number for number, name in enumerate(tops[sheet][first - 1], 1) if name is not None)
    area = {"min_row": first, "max_col": width}
    rows = [[_shown(cell) for cell in row] for row in sheet.iter_rows(**area)]
    for merged in sheet.merged_cells.ranges:  # one passage or answer for several rows
        if merged.min_row > first and merged.min_col <= width:
            for row in rows[merged.min_row - first : merged.max_row - first + 1]:
                row[merged.min_col - 1] = rows[merged.min_row - first][merged.min_col - 1]
    for row in _open(data, path, results=False)[sheet.title].iter_rows(**area):
        for cell in row:
            result = sheet.cell(cell.row, cell.column)
            if cell.data_type == "f" and result.value is None and result.data_type == "n":
                raise UserError(
                    f"{path}, cell {cell.coordinate}: the formula {str(cell.value)[:40]!r} has no stored result. "
                    "Open the file in a spreadsheet and save it, or make the cell text."
                )
    yield from table_records([(f"row {number}", row) for number, row in enumerate(rows, first)], path, columns)


def _open(data: bytes, path: Path, *, results: bool) -> Any:
    """A formula's cell holds its stored result, or without `results` the formula."""
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_size(path, sum(part.file_size for part in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it would not save again
            return openpyxl.load_workbook(io.BytesIO(data), data_only=results, keep_links=False)
    except UserError:
        raise
    except Exception as error:  # it raises many kinds, all for a file that is no whole workbook
        raise UserError(
            f"{path} is a zip archive, but no whole .xlsx workbook ({first_line(error)}). "
            "Save the sheet as CSV or .xlsx, or unpack the archive."
        ) from None


def _shown(cell: Any) -> Any:
    """The cell as the sheet shows it. A spreadsheet stores the typed answer 12% as 0.12, and 1,200 as 1200."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or isinstance(value, str | bool):
        return unescape(value) if isinstance(value, str) else "" if value is None else value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value).removesuffix(" 00:00:00")
    if form := re.fullmatch(r"(#,##)?0(?:\.(0+))?(%)?", cell.number_format):
        return format(value, f"{',' if form[1] else ''}.{len(form[2] or '')}{form[3] or 'f'}")
    return str(value).removesuffix(".0")
