"""A table as text. Each cell stands alone, behind the heading that says what it is."""

import re
from collections.abc import Sequence

_LONGEST_HEADING = 60  # characters
_YEAR = re.compile(r"\b(19|20)\d\d\b")
LIST_MARK = re.compile(
    r"[(（]?(\d+(\.\d+)*|[a-zA-Z]|[ivxlIVXL]+|[一二三四五六七八九十]+)[.)）、]|\d+(\.\d+)+|[•·▪●○◦■§*–-]"
)


def cell_texts(rows: Sequence[Sequence[str]], has_headings: bool = False) -> list[str]:
    """Row by row. Unless the file says that the first row has the headings, its looks decide."""
    rows = [row for row in rows if any(row)]
    if len(rows) > 1 and (has_headings or _look_like_headings(rows)):
        headings = [_as_label(heading) if heading else "" for heading in rows[0]]
        cells = [
            "".join(headings[column : column + 1]) + cell for row in rows[1:] for column, cell in enumerate(row) if cell
        ]
        unused = (
            h for column, h in enumerate(rows[0]) if h and not any(any(row[column : column + 1]) for row in rows[1:])
        )
        return [*unused, *cells]
    return [text for row in rows for text in _labelled([cell for cell in row if cell])]


def _as_label(text: str) -> str:
    return text + " " if _is_label(text) else text + ": "


def _is_label(text: str) -> bool:
    return text.endswith((":", "："))


def _is_name(text: str) -> bool:
    """Rather than a value or a sentence."""
    return len(text) <= _LONGEST_HEADING and not re.search(r"\d|[:：]\s*\S", _YEAR.sub("", text))


def _look_like_headings(rows: Sequence[Sequence[str]]) -> bool:
    first = [cell for cell in rows[0] if cell]
    if len(first) < 2 or not all(map(_is_name, first)) or any(map(_is_label, first)) or LIST_MARK.fullmatch(first[0]):
        return False
    if len(rows[0]) % 2 == 0 and all(_is_name(cell) for row in rows[1:] for cell in row[::2]):
        # Every other column may hold the names of the values beside it. With more than two, those must show numbers.
        has_values = [not all(_is_name(row[c]) for row in rows[1:] if c < len(row)) for c in range(1, len(rows[0]), 2)]
        return len(rows[0]) > 2 and not all(has_values)
    return True


def _labelled(cells: list[str]) -> list[str]:
    """Without headings above them, a cell is read with the label or the list's number to its left."""
    texts, waiting = list[str](), ""
    in_pairs = len(cells) % 2 == 0 and all(map(_is_name, cells[::2]))
    for column, cell in enumerate(cells):
        if column == len(cells) - 1 or (waiting and column % 2 and not _is_label(cell)):
            texts, waiting = [*texts, waiting + cell], ""
        elif LIST_MARK.fullmatch(cell) or cell in "$€£¥":
            waiting += cell + " "
        elif _is_label(cell) or (in_pairs and column % 2 == 0):
            waiting += _as_label(cell)
        else:
            texts, waiting = [*texts, waiting + cell], ""
    return texts
