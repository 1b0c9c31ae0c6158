"""From the pieces of text on a page to the order in which a person reads them: lines, columns and tables."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from mrc_ds.data.words import UNSPACED
from mrc_ds.documents.cells import LIST_MARK, cell_texts
from mrc_ds.documents.document import raised

# In ems, that is, as shares of the font's size.
_SAME_LINE, _SPACE, _GUTTER, _FAR = 0.5, 0.15, 0.9, 3.0
_WRAPPED = 1.4  # the most from one line of a cell to the next. A new row has more room
_SMALL = 0.85  # a superscript is no larger
_PROSE = 24  # characters in the usual line of a column of prose, where one of an unspaced script counts as two
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_WIDE = re.compile(f"[{UNSPACED}]")


class Span(NamedTuple):
    text: str
    left: float
    right: float
    y: float  # of its baseline, from the bottom of the page
    size: float


Line = list[Span]  # its cells, from left to right


class Run(NamedTuple):
    """Lines that are read one after another."""

    lines: list[Span]
    is_cell: bool = False


def lines_of(spans: Iterable[Span]) -> list[Line]:
    """From the top. Spans that stand close together are one cell, and a wider gap starts the next."""
    rows: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: -span.y):
        if span.text.strip():
            largest = max(rows[-1], key=lambda own: own.size) if rows else None
            if largest and abs(largest.y - span.y) <= _SAME_LINE * max(largest.size, span.size):
                rows[-1].append(span)
            else:
                rows.append([span])
    return [_cells(sorted(row, key=lambda span: span.left)) for row in rows]


def _cells(row: Sequence[Span]) -> Line:
    backwards = _is_right_to_left("".join(span.text for span in row))
    cells = [row[0]]
    for span in row[1:]:
        cell, text = cells[-1], span.text
        gap, size = span.left - cell.right, max(cell.size, span.size)
        if gap >= _GUTTER * size:
            cells.append(span)
        elif not (text == cell.text and abs(span.left - cell.left) < _SPACE * size):  # printed twice, to look bold
            # Text that is raised by the operator Ts is reported on its line's baseline, so only a lower one is none.
            is_raised = span.size <= _SMALL * cell.size and span.y > cell.y - 0.05 * size
            is_raised &= gap < _SPACE * size and not cell.text[-1].isspace() and span.text.strip().isascii()
            is_unspaced = _WIDE.match(cell.text[-1]) and _WIDE.match(text)
            space = " " if gap >= _SPACE * size and not is_unspaced else ""
            text = text + space + cell.text if backwards else cell.text + space + (raised(text) if is_raised else text)
            cells[-1] = Span(
                text, cell.left, max(cell.right, span.right), cell.y if cell.size >= size else span.y, size
            )
    return [cell._replace(text=" ".join(cell.text.split())) for cell in cells]


def _is_right_to_left(text: str) -> bool:
    return 2 * len(_RIGHT_TO_LEFT.findall(text)) > sum(map(str.isalpha, text))


def runs_of(lines: Sequence[Line]) -> list[Run]:
    """Ordinary text, each column and each cell of a table, in reading order."""
    runs, at = [Run([])], 0
    while at < len(lines):
        count, columns = _grid_at(lines, at)
        block, at = lines[at : at + count], at + count
        if count > 1 and not all(LIST_MARK.fullmatch(cell.text) for cell in _column(block, columns[0])):
            runs += [*_grid(block, columns), Run([])]
            continue
        for line in block:
            pieces = _far_apart(line)
            if len(pieces) == 1:
                runs[-1].lines.append(pieces[0])
            else:
                runs += [*_as_cells(cell_texts([[piece.text for piece in pieces]]), pieces[0]), Run([])]
    return [run for run in runs if run.lines]


def _far_apart(line: Line) -> Line:
    """In a line that belongs to no grid, a moderate gap is only a wide space, as is any within prose."""
    pieces, is_prose = [line[0]], any(len(cell.text) > 2 * _PROSE for cell in line)
    for cell in line[1:]:
        last = pieces[-1]
        if is_prose or cell.left - last.right < _FAR * cell.size or LIST_MARK.fullmatch(last.text):
            texts = [last.text, cell.text][:: -1 if _is_right_to_left(last.text + cell.text) else 1]
            pieces[-1] = last._replace(text=" ".join(texts), right=cell.right)
        else:
            pieces.append(cell)
    return pieces


Column = tuple[float, float]


def _merged(columns: Iterable[Column], line: Line) -> list[Column]:
    found: list[Column] = []
    for left, right in sorted([*columns, *((cell.left, cell.right) for cell in line)]):
        if found and left - found[-1][1] < _GUTTER * line[0].size / 2:
            found[-1] = found[-1][0], max(found[-1][1], right)
        else:
            found.append((left, right))
    return found


def _grid_at(lines: Sequence[Line], first: int) -> tuple[int, list[Column]]:
    """How many lines from that one on keep a gutter free between them, and where their columns lie."""
    columns, count = _merged([], lines[first]), 1
    for above, line in pairwise(lines[first:]):
        wider, drop = _merged(columns, line), (above[0].y - line[0].y) / line[0].size
        # The lines of two columns need not be level, so a grid may start with a line of each.
        goes_on = len(columns) > 1 or drop < 1
        closes_a_gutter = len(wider) < len(columns) and len(line) < len(wider)
        if not goes_on or len(wider) < 2 or closes_a_gutter or drop > (2 * _FAR if len(line) > 1 else _FAR):
            break
        columns, count = wider, count + 1
    if count > 1 and sum(len(_column(lines[first : first + count], own)) > 1 for own in columns) < 2:
        return 1, columns  # a single line with a gap, which those below it happen not to reach
    return count, columns


def _column(lines: Sequence[Line], column: Column) -> list[Span]:
    inside = ([cell for cell in line if column[0] <= cell.left <= column[1]] for line in lines)
    return [cells[0]._replace(text=" ".join(c.text for c in cells), right=cells[-1].right) for cells in inside if cells]


def _grid(lines: Sequence[Line], columns: list[Column]) -> Iterator[Run]:
    if _is_right_to_left("".join(cell.text for line in lines for cell in line)):
        columns = columns[::-1]
    texts = [_column(lines, column) for column in columns]
    is_prose = all(median(len(cell.text) + len(_WIDE.findall(cell.text)) for cell in own) >= _PROSE for own in texts)
    # Blocks that stand side by side, such as those of two signatures, have labels of their own.
    have_labels = all(any(re.search(r"[:：]\s*\S", cell.text) for cell in own) for own in texts)
    if is_prose or have_labels:
        yield from map(Run, texts)
        return
    rows: list[list[str]] = []
    for above, line in pairwise([[], *lines]):
        cells = ["".join(cell.text for cell in _column([line], column)) for column in columns]
        is_wrapped = above and above[0].y - line[0].y <= _WRAPPED * line[0].size
        if is_wrapped and sum(map(bool, cells)) < sum(map(bool, rows[-1])) and (not cells[0] or not any(cells[1:])):
            rows[-1] = [f"{old}\n{new}".strip() for old, new in zip(rows[-1], cells, strict=True)]
        else:
            rows.append(cells)
    last = max(number for number, row in enumerate(rows) if any(row[1:]))  # short lines below a table are not of it
    yield from _as_cells([*cell_texts(rows[: last + 1]), *(row[0] for row in rows[last + 1 :])], lines[0][0])


def _as_cells(texts: Iterable[str], place: Span) -> Iterator[Run]:
    return (Run([place._replace(text=line) for line in text.split("\n")], is_cell=True) for text in texts)
