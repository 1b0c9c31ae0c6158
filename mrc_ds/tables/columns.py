"""The columns of a table, from the user's file of questions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mrc_ds.data.reading.repairs import whole_characters
from mrc_ds.system.errors import UserError, suggest
from mrc_ds.system.text import read_text
from mrc_ds.system.values import convert, read_yaml

FILE, PROBLEM, CHECKED = "file", "problem", "checked"
ENDINGS = ("", "_text", "_line", "_confidence", "_sentence")  # of each question's cells

Order = Literal["day-first", "month-first"]
_OPTIONS: dict[str, Any] = {
    "type": Literal["text", "date", "number", "duration"],
    "several": bool,
    "order": Order | None,
}


@dataclass(frozen=True)
class Column:
    name: str
    question: str
    type: str = "text"
    several: bool = False
    order: Order | None = None  # of a date in figures

    @property
    def cells(self) -> list[str]:
        return [self.name + ending for ending in ENDINGS]


def read_columns(path: Path) -> list[Column]:
    entries, written = read_yaml(path), read_text(path)
    example = "Write a line for each column, such as `rent: How much is the rent?`."
    if not entries:
        raise UserError(f"{path} holds no questions. {example}")
    columns = []
    for name, entry in entries.items():
        given = dict(entry) if isinstance(entry, dict) else {"question": entry}
        question = given.pop("question", None)
        if not name.strip() or not isinstance(question, str) or not question.strip():
            raise UserError(f"{path}: the column {name!r} needs a name and one question, as text. {example}")
        if re.search(rf"{re.escape(question)}(?<![?？؟.。])[ \t]+#", written):
            raise UserError(f"{path}: YAML ends the question for {name} at its #. Put the question in quotes.")
        for key in given.keys() - _OPTIONS.keys():
            advice = suggest(key, _OPTIONS) or " If that is the rest of the question, put the question in quotes."
            raise UserError(f"{path}: the column {name} has no option {key!r}.{advice}")
        options = {key: convert(value, _OPTIONS[key], f"{path}: {name}'s {key}") for key, value in given.items()}
        columns.append(Column(whole_characters(name).strip(), " ".join(whole_characters(question).split()), **options))
        if columns[-1].order and columns[-1].type != "date":
            raise UserError(f"{path}: the column {name} has an order, which is for `type: date`.")
    names = [name.casefold() for name in (*header_of(columns), CHECKED)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path}: the table would have two columns called {twice[0]}. Give that question another name.")
    return columns


def header_of(columns: Sequence[Column]) -> list[str]:
    return [FILE, *(name for column in columns for name in column.cells), PROBLEM]
