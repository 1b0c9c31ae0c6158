"""Excel's .xlsx. Only the cells that hold something are kept, wherever else the sheet has been formatted."""

import io
import warnings
import zipfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from mrc_ds.data.examples import NOWHERE
from mrc_ds.data.formats.cell_text import spellings
from mrc_ds.data.formats.columns import Columns
from mrc_ds.data.formats.records import Fields, Record
from mrc_ds.data.formats.tables import LINES_ABOVE_HEADER, Row, is_header, table_records
from mrc_ds.data.offsets import locate
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.text import check_size

Cells = dict[int, ReadOnlyCell]  # of one row, by column


class _Parser(WorkSheetParser):
    """openpyxl's public ways to read a sheet either make up every empty and merged cell, or miss the merged ranges."""

    def parse_cell(self, element: Any) -> dict[str, Any]:
        """A formula's cell holds its stored result, or where there is none, the formula."""
        cell: dict[str, Any] = super().parse_cell(element)
        if cell["value"] is None and cell["data_type"] == "n" and (formula := element.find(FORMULA_TAG)) is not None:
            cell |= {"value": f"={formula.text or ''}", "data_type": "f"}
        return cell


class _Table(NamedTuple):
    sheet: str
    header: Cells
    rows: dict[int, Cells]  # below the header, by their numbers


def workbook_records(data: bytes, path: Path, columns: Columns) -> Iterator[Record]:
    above: list[list[Any]] = []
    with _opened(data, path) as book:
        visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        tables = [table for sheet in visible if (table := _table(sheet, columns, above))]
    if not tables:
        widest: list[Any] = max([[], *above], key=len)
        advice = columns.advice(widest)
        raise UserError(f"{path} has no sheet whose header names a question and a context column. {advice}")
    if len(tables) > 1:
        names = ", ".join(table.sheet for table in tables)
        raise UserError(f"{path} has questions on several sheets ({names}). Save each as a file of its own.")
    yield from table_records(list(_texts(tables[0], path, columns)), path, columns)


@contextmanager
def _opened(data: bytes, path: Path) -> Iterator[Any]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_size(path, sum(part.file_size for part in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it would not save again
            yield openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
    except UserError:
        raise
    except Exception as error:  # it raises many kinds, all for a file that is no whole workbook
        raise UserError(
            f"{path} is a zip archive, but no whole .xlsx workbook ({first_line(error)}). "
            "Save the sheet as CSV or .xlsx, or unpack the archive."
        ) from None


def _table(sheet: Any, columns: Columns, above: list[list[Any]]) -> _Table | None:
    """None for a sheet without our header. The rows that were taken for none are added to `above`."""
    book = sheet.parent
    with sheet._get_source() as source:
        parser = _Parser(source, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        filled = _filled_rows(parser, sheet)
        for _, header in islice(filled, LINES_ABOVE_HEADER):
            if is_header(names := [cell.value for cell in header.values()], columns):
                break
            above.append(names)
        else:
            return None
        rows = {number: cells for number, cells in filled if not header.keys().isdisjoint(cells)}
    numbers = sorted(rows)
    for merged in (
        parser.merged_cells.mergeCell if parser.merged_cells else ()
    ):  # one passage or answer for several rows
        if cell := rows.get(merged.min_row, {}).get(merged.min_col):
            for number in numbers[bisect_right(numbers, merged.min_row) : bisect_right(numbers, merged.max_row)]:
                rows[number][merged.min_col] = cell
    return _Table(sheet.title, header, rows)


def _filled_rows(parser: _Parser, sheet: Any) -> Iterator[tuple[int, Cells]]:
    for number, cells in parser.parse():
        parser.row_dimensions.clear()  # it would keep the height and colour of every row
        if filled := {cell["column"]: ReadOnlyCell(sheet, **cell) for cell in cells if cell["value"] is not None}:
            yield number, filled


def _texts(table: _Table, path: Path, columns: Columns) -> Iterator[Row]:
    names = {column: spellings(cell)[0] for column, cell in table.header.items()}
    yield "the header", list(names.values())
    roles = columns.renamed(Fields({name: column for column, name in names.items()}))
    for number, row in table.rows.items():
        passage = spellings(row[roles["context"]])[0] if roles["context"] in row else ""
        texts = dict.fromkeys(names, "")
        for column in names.keys() & row.keys():
            cell = row[column]
            if cell.data_type == "f":
                raise UserError(
                    f"{path}, cell {cell.coordinate}: the formula {cell.value[:40]!r} has no stored result. "
                    "Open the file in a spreadsheet and save it, or make the cell text."
                )
            shown = spellings(cell)
            choices = shown if len(shown) > 1 and column != roles["id"] else []
            texts[column] = next((text for text in choices if _stands_in(text, str(passage))), shown[0])
        if any(str(text).strip() for text in texts.values()):
            yield f"row {number}", list(texts.values())


def _stands_in(text: str, passage: str) -> bool:
    return locate(passage, text, None)[0].start != NOWHERE
