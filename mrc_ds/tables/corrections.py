"""Which cells of a table a person has changed, however their spreadsheet has saved the others.

A hidden file beside the table remembers what we wrote. A copy of the table that lacks it still shows a changed value,
as that no longer follows from the words in NAME_text.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import json_line, read_journal, real, written_aside
from mrc_ds.tables.columns import CHECKED, Column, Order
from mrc_ds.tables.sheets import Sheet, shown
from mrc_ds.tables.values import key_of, parts_of, readings_of, text_of

MEMORY_FORMAT = 1
_UNTICKED = ("", "0", "no", "n", "false", "falsch", "faux", "-", "☐", "否")
_NUMBER, _DATE = Column("", "", "number"), Column("", "", "date")

# Of one row: its `file`; the `cells` that we last wrote; the model's `answers`, by a key of all that they follow from;
# the `document`'s stamp; and the columns that are `unseen`, as they were added after the row had been checked.
Memory = dict[str, Any]


def memory_of(table: Path) -> Path:
    return real(table).with_name(f".{real(table).name[:60]}.filled.jsonl")


def write_memory(table: Path, rows: Iterable[Memory], is_touched: bool) -> None:
    with written_aside(memory_of(table)) as aside, aside.open("w", encoding="utf-8") as file:
        aside.chmod(table.stat().st_mode & 0o777)  # it holds what the table does
        file.write(json_line({"format_version": MEMORY_FORMAT, "is_touched": is_touched}))
        file.writelines(map(json_line, rows))


def read_memory(table: Path) -> tuple[dict[str, Memory], bool]:
    """By file; and whether a person has ever saved the table, so that its layout is theirs."""
    first, *rows = (read_journal(memory_of(table)) if table.exists() else []) or [None]
    if first is None:
        return {}, True
    check_format(first.get("format_version"), MEMORY_FORMAT, memory_of(table))
    return {text_of(row["file"]): row for row in rows}, first["is_touched"]


class Corrections:
    def __init__(self, sheet: Sheet, columns: Sequence[Column], memory: dict[str, Memory] | None = None) -> None:
        self.sheet, self.memory = sheet, read_memory(sheet.path)[0] if memory is None else memory
        self.is_filled = bool(self.memory) or any(sheet.has(f"{column.name}_confidence") for column in columns)
        self._order = _order_of(sheet, columns)

    def is_checked(self, file: str) -> bool:
        return text_of(self.sheet.cell(file, CHECKED)).casefold() not in _UNTICKED

    def is_changed(self, file: str, name: str, column: Column | None = None) -> bool:
        """`column` is given for the cell that holds its value."""
        now, written = self.sheet.cell(file, name), self.memory.get(file, {}).get("cells", {})
        if file not in self.sheet.rows or not self.sheet.has(name):
            return False
        if name in written:
            before = written[name] if isinstance(now, list) else shown(written, name)
            return not self._is_same(before, now, column)
        if column is None:
            return False
        words = self.sheet.cell(file, f"{name}_text")
        return not self._is_same(words, now, column) and not self._follows_from(words, now, column)

    def is_label(self, file: str, column: Column) -> bool:
        """In a table that we filled, only what a person has changed or checked is. In any other, every cell."""
        if not self.sheet.has(column.name):
            return False
        is_checked = self.is_checked(file) and column.name not in self.memory.get(file, {}).get("unseen", ())
        if not self.is_filled or is_checked:
            return True
        return (file in self.memory or self.sheet.has(f"{column.name}_text")) and self.is_changed(
            file, column.name, column
        )

    def values(self, file: str, column: Column) -> list[str]:
        """Those in a cell. A date in figures is read as the table's other dates are."""
        found = {}
        for part in parts_of(self.sheet.cell(file, column.name), column):
            readings = readings_of(part, replace(column, order=self._order or column.order))
            if len(readings) != 1:
                cause = f"may be {' or '.join(readings)}" if readings else f"is not one {column.type}"
                advice = " Write it as 2009-04-30, or give the column an `order`" * (column.type == "date")
                raise UserError(f"its {column.name}, {part!r}, {cause}.{advice}".rstrip("."))
            found[key_of(readings[0], column)] = readings[0]
        return list(found.values())

    def _follows_from(self, words: Any, cell: Any, column: Column) -> bool:
        theirs, ours = parts_of(cell, column), parts_of(words, column)
        if column.type == "text" or len(theirs) != len(ours):
            return False
        as_saved = replace(column, order=self._order)
        pairs = zip(theirs, ours, strict=True)
        return all(len(own := readings_of(b, column)) == 1 and own[0] in readings_of(a, as_saved) for a, b in pairs)

    def _is_same(self, written: Any, now: Any, column: Column | None) -> bool:
        """A spreadsheet turns what looks like a number or a date into one, and saves that in its own way."""
        before, after = text_of(written), text_of(now)
        if before == after or (before.casefold() == after.casefold() and before.casefold() in ("true", "false")):
            return True
        if isinstance(now, float) and before.endswith("%"):
            after = f"{Decimal(after) * 100}%"
        for kind, looks in ((_DATE, r"[\w\s,./-]{5,20}"), (_NUMBER, r"\W{0,2}[\d\s.,]+(E[+-]?\d+)?\W{0,2}")):
            if all(re.fullmatch(looks, text) for text in (before, after)) and not re.search(r"[^\W\d]{10}", before):
                ours, theirs = readings_of(before, kind), readings_of(after, replace(kind, order=self._order))
                if self._agree(ours, theirs, before, after, column):
                    return True
        return False

    @staticmethod
    def _agree(ours: tuple[str, ...], theirs: tuple[str, ...], before: str, after: str, column: Column | None) -> bool:
        if len(ours) > 1 and column and column.type != "text" and re.match(r"\d{4}-", after):
            return False  # a flagged value, which the person has settled
        if len(ours) == 1 and re.fullmatch(r"\d{4}-\d\d", ours[0]):  # a month becomes its first day, or Jan-12
            first = f"{ours[0]}-01"
            return first in theirs or readings_of(f"1-{after}", _DATE) == (first,)
        if "E" in after and ours and theirs and "-" not in ours[0][1:]:
            return abs(Decimal(ours[0]) - Decimal(theirs[0])) <= abs(Decimal(ours[0])) / 10**5
        return bool({*ours} & {*theirs}) or (bool(ours) and after.replace(",", ".") == before)


def _order_of(sheet: Sheet, columns: Sequence[Column]) -> Order | None:
    """In which the table's dates in figures are written, if those that can be read in only one way agree."""
    cells = (text_of(cell) for column in columns if column.type == "date" for cell in sheet.column(column.name))
    pairs = [(int(m[1]), int(m[2])) for cell in cells if (m := re.fullmatch(r"(\d\d?)/(\d\d?)/\d+", cell))]
    is_day_first, is_month_first = (any(pair[side] > 12 for pair in pairs) for side in (0, 1))
    return None if is_day_first == is_month_first else "day-first" if is_day_first else "month-first"
