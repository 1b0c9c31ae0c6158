"""The table of `mrc-ds extract`: its columns from the user's questions, its rows, and the files that hold it."""

import codecs
import csv
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from mrc_ds.data.formats.sheets import CELL_LENGTH, SHEET_ROWS, fits_a_cell, is_formula, write_workbook
from mrc_ds.data.reading.repairs import whole_characters
from mrc_ds.data.words import UNSPACED
from mrc_ds.documents.document import Document
from mrc_ds.outputs.answer import Answer
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import json_line
from mrc_ds.system.text import read_text
from mrc_ds.system.values import read_yaml

FILE, PROBLEM = "file", "problem"
_ENDINGS = ("", "_line", "_confidence")
_BREAK_IN_UNSPACED_TEXT = re.compile(rf"(?<=[{UNSPACED}])\n(?=[{UNSPACED}])")

Row = dict[str, Any]
Writer = Callable[[IO[bytes], Sequence[str], Iterable[Row]], None]


def read_questions(path: Path) -> dict[str, str]:
    """Each column's name with its question."""
    questions, written = read_yaml(path), read_text(path)
    example = "Write a line for each column, such as `rent: How much is the rent?`."
    if not questions:
        raise UserError(f"{path} holds no questions. {example}")
    for name, question in questions.items():
        if not name.strip() or not isinstance(question, str) or not question.strip():
            raise UserError(f"{path}: the column {name!r} needs a name and one question, as text. {example}")
        if re.search(rf"{re.escape(question)}(?<![?？؟.。])[ \t]+#", written):
            raise UserError(f"{path}: YAML ends the question for {name} at its #. Put the question in quotes.")
    questions = {whole_characters(name): " ".join(whole_characters(text).split()) for name, text in questions.items()}
    names = header_of(questions)
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path}: the table would have two columns called {twice[0]}. Give that question another name.")
    return questions


def header_of(questions: Mapping[str, str]) -> list[str]:
    return [FILE, *(name + ending for name in questions for ending in _ENDINGS), PROBLEM]


def cells_of(name: str, document: Document, parts: Sequence[Answer], as_lists: bool) -> Row:
    """One question's three cells. `as_lists` is for a model whose answers may have several parts."""
    columns: tuple[list[Any], ...] = (
        [" ".join(_BREAK_IN_UNSPACED_TEXT.sub("", part.text).split()) for part in parts],
        [document.place_of(part.start) for part in parts],
        [round(part.confidence, 3) for part in parts],
    )
    return {
        name + ending: values if as_lists else next(iter(values), None)
        for ending, values in zip(_ENDINGS, columns, strict=True)
    }


def writer_for(path: Path, rows: int) -> Writer:
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise UserError(f"{path}: the table's name must end in one of {', '.join(_WRITERS)}.")
    if suffix == ".xlsx" and rows > SHEET_ROWS:
        raise UserError(f"A sheet holds {SHEET_ROWS:,} documents, not {rows:,}. Write .csv or .jsonl.")
    return _WRITERS[suffix]


def _json_lines(file: IO[bytes], header: Sequence[str], rows: Iterable[Row]) -> None:
    file.writelines(json_line({name: row.get(name) for name in header}).encode() for row in rows)


def _one_cell(value: Any) -> Any:
    """The parts of an answer share its cells. Their confidence is the lowest, so that the column can be sorted."""
    if not isinstance(value, list):
        return value
    if len(value) < 2:
        return next(iter(value), None)
    return min(value) if isinstance(value[0], float) else "; ".join(map(str, value))


def _sheet(header: Sequence[str], rows: Iterable[Row]) -> Iterator[Sequence[Any]]:
    return chain([header], ([_one_cell(row.get(name)) for name in header] for row in rows))


def _separated(separator: str, file: IO[bytes], header: Sequence[str], rows: Iterable[Row]) -> None:
    text = codecs.getwriter("utf-8-sig")(file)  # without the mark, Excel takes a local encoding
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [f"'{cell}" if is_formula(cell) else cell for cell in cells] for cells in _sheet(header, rows)
    )


def _workbook(file: IO[bytes], header: Sequence[str], rows: Iterable[Row]) -> None:
    def checked(cells: Sequence[Any]) -> Sequence[Any]:
        if not all(fits_a_cell(cell) for cell in cells if isinstance(cell, str)):
            raise UserError(
                f"An answer from {cells[0]} is longer than the {CELL_LENGTH:,} characters that a cell of a workbook "
                "holds. Write .csv or .jsonl."
            )
        return cells

    write_workbook(file, map(checked, _sheet(header, rows)))


_WRITERS: dict[str, Writer] = {
    ".csv": partial(_separated, ","),
    ".tsv": partial(_separated, "\t"),
    ".xlsx": _workbook,
    ".jsonl": _json_lines,
}
