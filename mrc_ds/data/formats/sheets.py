"""Writing for spreadsheets, in which users' text must stay text and never run as a formula."""

import io
import re
import zipfile
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple

CELL_LENGTH, SHEET_ROWS = 32_767, 1_048_575  # Excel's limits; the rows are those below the header
_MOST_LINKS = 65_000
_SHADE = "FFFFE699"

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def is_formula(cell: object) -> bool:
    """Whether a spreadsheet might run this cell of a CSV file. An apostrophe in front of it prevents that."""
    return isinstance(cell, str) and bool(_FORMULA.match(cell))


def fits_a_cell(text: str) -> bool:
    return len(_escaped(text).encode("utf-16-le")) <= 2 * CELL_LENGTH


def _escaped(text: str) -> str:
    return _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


class Styled(NamedTuple):
    value: Any
    link: str | None = None
    is_shaded: bool = False


def put(cell: Any, styled: Styled) -> Any:
    """Into a cell of openpyxl's, which it returns. It takes away our own shading, but no other."""
    from openpyxl.styles import Font, PatternFill

    cell.value = (_escaped(styled.value) or None) if isinstance(styled.value, str) else styled.value
    if isinstance(cell.value, str):
        cell.data_type, cell.number_format = "s", "@"  # text, also if it starts with = or is edited later
    elif cell.is_date or cell.number_format == "@":  # what the cell held before must not change how a number shows
        cell.number_format = "General"
    if styled.link:
        cell.hyperlink, cell.font = styled.link, Font(color="FF0563C1", underline="single")
    if styled.is_shaded:
        cell.fill = PatternFill("solid", fgColor=_SHADE)
    elif cell.has_style and cell.fill.fgColor.rgb == _SHADE:
        cell.fill = PatternFill()
    return cell


def write_workbook(file: IO[bytes], rows: Iterable[Sequence[Any]]) -> None:
    """One sheet. The rows are compressed as they come, so only the finished file is ever in memory.

    `Workbook.save` would go through a temporary file, and on a full disk leave writers that fail again at exit.
    """
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.drawing.spreadsheet_drawing import SpreadsheetDrawing
    from openpyxl.worksheet._writer import WorksheetWriter
    from openpyxl.writer.excel import ExcelWriter

    def cell_of(sheet: Any, value: Any) -> Any:
        styled = value if isinstance(value, Styled) else Styled(value)
        if len(sheet._hyperlinks) >= _MOST_LINKS:
            styled = styled._replace(link=None)
        return put(WriteOnlyCell(sheet), styled)

    class Streaming(ExcelWriter):
        def write_worksheet(self, sheet: Any) -> None:
            with self._archive.open(sheet.path[1:], "w") as part:
                sheet._writer = WorksheetWriter(sheet, part)
                sheet._writer.write_top()
                try:
                    for row in rows:
                        sheet.append([cell_of(sheet, value) for value in row])
                finally:
                    sheet.close()
            sheet._drawing, sheet._rels = SpreadsheetDrawing(), sheet._writer._rels
            self.manifest.append(sheet)

    book = openpyxl.Workbook(write_only=True)
    book.create_sheet()
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        Streaming(book, archive).save()
    file.write(packed.getbuffer())
