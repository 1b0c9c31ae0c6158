"""The files that hold a table. A new one is written row by row, and one that a person has saved is changed in place."""

import codecs
import csv
import io
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from mrc_ds.data.formats.sheets import CELL_LENGTH, SHEET_ROWS, Styled, fits_a_cell, is_formula, put, write_workbook
from mrc_ds.data.formats.tables import LINES_ABOVE_HEADER, find_header
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.files import json_line
from mrc_ds.system.text import check_size, read_bytes, read_text
from mrc_ds.tables.columns import FILE
from mrc_ds.tables.values import text_of

Row = dict[str, Any]
Styling = Callable[[Row, str], Styled]  # for a row and the name of a column

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (*_SEPARATORS, ".xlsx", ".jsonl")


def check_name(path: Path, rows: int) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: the table's name must end in one of {', '.join(SUFFIXES)}.")
    if path.suffix.lower() == ".xlsx" and rows > SHEET_ROWS:
        raise UserError(f"A sheet holds {SHEET_ROWS:,} documents, not {rows:,}. Write .csv or .jsonl.")


def shown(row: Row, name: str) -> Any:
    """Several values share their cells. Their confidence is the lowest, so that the column can be sorted."""
    if not isinstance(value := row.get(name), list):
        return value
    if len(value) < 2:
        return next(iter(value), None)
    return min(value) if name.endswith("_confidence") else text_of(value)


def _for_workbook(row: Row, name: str, styling: Styling) -> Styled:
    if isinstance(value := shown(row, name), str) and not fits_a_cell(value):
        raise UserError(
            f"An answer from {row[FILE]} is longer than the {CELL_LENGTH:,} characters that a cell of a workbook "
            "holds. Write .csv or .jsonl."
        )
    return styling(row, name)._replace(value=value)


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if is_formula(cell) else cell


def _write_separated(file: IO[bytes], rows: Iterable[Iterable[Any]], separator: str) -> None:
    text = codecs.getwriter("utf-8-sig")(file)  # without the mark, Excel takes a local encoding
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Row], styling: Styling) -> None:
    with path.open("wb") as file:
        if (suffix := path.suffix.lower()) == ".jsonl":
            file.writelines(json_line({name: row.get(name) for name in header}).encode() for row in rows)
        elif suffix == ".xlsx":
            write_workbook(
                file, chain([header], ([_for_workbook(row, name, styling) for name in header] for row in rows))
            )
        else:
            grid = chain([header], ([shown(row, name) for name in header] for row in rows))
            _write_separated(file, (map(_as_text, cells) for cells in grid), _SEPARATORS[suffix])


class Sheet:
    """A table as a person has saved it. What is not changed is written back as it was, in its own place."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self._suffix = path, path.suffix.lower()
        self._separator = _SEPARATORS.get(self._suffix, ",")
        self._grid = self._cells_of_workbook() if self._suffix == ".xlsx" else self._cells_of(read_text(path, encoding))
        top = next((n for n, cells in enumerate(self._grid[:LINES_ABOVE_HEADER]) if _is_header(cells)), None)
        if top is None:
            raise UserError(f"{path} has no column called {FILE}, which says what document each row is about.")
        self._top, names = top, [_name(cell) for cell in self._grid[top]]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise UserError(f"{path} has two columns called {twice[0]}. Rename one of them.")
        self._columns = {name: place for place, name in enumerate(names) if name}
        self.rows: dict[str, int] = {}  # by the name of each one's file
        for place in range(top + 1, len(self._grid)):
            name = text_of(self._cell(place, FILE)).replace("\\", "/").removeprefix("./")
            if name and name.casefold() != FILE and self.rows.setdefault(name, place) != place:
                raise UserError(f"{path} has two rows for {name}. Keep one, with any several values joined by ;.")

    def _cells_of(self, text: str) -> list[list[Any]]:
        try:
            if self._suffix == ".jsonl":
                rows = [json.loads(line) for line in text.split("\n") if line.strip()]
                header = list(dict.fromkeys(name for row in rows for name in row))
                return [header, *([row.get(name) for name in header] for row in rows)]
            top = list(islice(io.StringIO(text, newline=None), LINES_ABOVE_HEADER))
            _, self._separator = find_header(top, _is_header, self._separator) or (0, self._separator)
            return list(
                csv.reader(io.StringIO(text.rstrip("\x1a"), newline=""), delimiter=self._separator, strict=True)
            )
        except (ValueError, csv.Error, TypeError, AttributeError) as error:
            raise UserError(f"{self.path} cannot be read as a table: {first_line(error)}") from None

    def _cells_of_workbook(self) -> list[list[Any]]:
        """Their values are read, and their formulas are kept."""
        import openpyxl
        from openpyxl.utils.escape import unescape

        data = read_bytes(self.path)
        try:
            check_size(self.path, sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()))
            self._book, results = (openpyxl.load_workbook(io.BytesIO(data), data_only=only) for only in (False, True))
        except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
            raise UserError(f"{self.path} is not a whole workbook: {first_line(error)}") from None
        for sheet, computed in zip(self._book.worksheets, results.worksheets, strict=True):
            self._sheet = sheet
            # Only the cells that hold something, as a far one may have been coloured.
            filled = {place: cell.value for place, cell in self._sheet._cells.items() if cell.value is not None}
            grid: list[list[Any]] = [[] for _ in range(max((row for row, _ in filled), default=0))]
            for (row, column), value in sorted(filled.items()):
                value = value if (result := computed.cell(row, column).value) is None else result
                grid[row - 1] += [None] * (column - len(grid[row - 1]) - 1)
                grid[row - 1].append(unescape(value) if isinstance(value, str) else value)
            if any(map(_is_header, grid[:LINES_ABOVE_HEADER])):
                return grid
        return []

    def has(self, name: str) -> bool:
        return _name(name) in self._columns

    def _cell(self, row: int, name: str) -> Any:
        return next(iter(self._grid[row][self._columns[_name(name)] :]), None) if self.has(name) else None

    def cell(self, file: str, name: str) -> Any:
        return self._cell(self.rows[file], name) if file in self.rows else None

    def column(self, name: str) -> Iterator[Any]:
        return (self._cell(row, name) for row in self.rows.values())

    def set(self, row: Row, names: Iterable[str], styling: Styling) -> None:
        """A new row goes to the bottom and a new column to the right, so that no formula's cells move."""
        if (file := text_of(row[FILE])) not in self.rows:
            self.rows[file], names = len(self._grid), [FILE, *names]
            self._grid.append([])
        for name in names:
            if not self.has(name):
                self._columns[_name(name)] = max(map(len, self._grid))
                self._put(self._top, name, Styled(name))
            if self._suffix == ".xlsx":
                self._put(self.rows[file], name, _for_workbook(row, name, styling))
            else:
                self._put(
                    self.rows[file], name, Styled(row.get(name) if self._suffix == ".jsonl" else shown(row, name))
                )

    def _put(self, row: int, name: str, cell: Styled) -> None:
        column, value = self._columns[_name(name)], cell.value
        if self._suffix == ".xlsx":
            put(self._sheet.cell(row + 1, column + 1), cell)
        elif self._suffix != ".jsonl":  # where cells are parted by semicolons, the decimal mark is a comma
            value = (
                text_of(value).replace(".", ",")
                if isinstance(value, float) and self._separator == ";"
                else _as_text(value)
            )
        self._grid[row] += [None] * (column + 1 - len(self._grid[row]))
        self._grid[row][column] = value

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            if self._suffix == ".xlsx":
                self._book.save(packed := io.BytesIO())
                file.write(packed.getbuffer())
                return
            width = max(map(len, self._grid))
            header, *rows = grid = [[*cells, *[None] * (width - len(cells))] for cells in self._grid]
            if self._suffix == ".jsonl":
                file.writelines(json_line(dict(zip(header, cells, strict=True))).encode() for cells in rows)
            else:
                _write_separated(file, grid, self._separator)


def _name(cell: Any) -> str:
    return text_of(cell).casefold()


def _is_header(cells: Sequence[Any] | Mapping[str, Any]) -> bool:
    return FILE in map(_name, cells)
