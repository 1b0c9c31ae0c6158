"""The values of a column: where a text gives one, what a cell holds, and when two are the same."""

import re
import unicodedata
from decimal import Decimal
from functools import lru_cache
from typing import Any

from mrc_ds.data.words import UNSPACED, is_word_boundary
from mrc_ds.tables.columns import Column
from mrc_ds.tables.dates import dates_in
from mrc_ds.tables.mentions import Mention, narrowed
from mrc_ds.tables.quantities import durations_in, in_figures, in_smallest_unit, numbers_in

SEPARATOR = "; "
_BREAK_IN_UNSPACED_TEXT = re.compile(rf"(?<=[{UNSPACED}])\n(?=[{UNSPACED}])")


def on_one_line(text: str) -> str:
    return " ".join(_BREAK_IN_UNSPACED_TEXT.sub("", text).split())


def mentions(text: str, column: Column) -> list[Mention]:
    """Of any value of a column that is not one of text."""
    if column.type == "date":
        return dates_in(text, column.order)
    return numbers_in(text) if column.type == "number" else durations_in(text)


def _letters(text: str) -> str:
    return "".join(
        sign
        for sign in unicodedata.normalize("NFKD", text).casefold().replace("&", "and")
        if sign.isalnum() or sign in "+#"
    )


def key_of(value: str, column: Column) -> str:
    """Two values are the same if this is. Text may differ in its case, accents, spaces and punctuation."""
    if column.type == "text":
        return _letters(re.sub(r"(?<=\d)\.(?=\d)", "#", value)) or value
    return in_smallest_unit(value) if column.type == "duration" else value


def places_of(value: str, text: str, column: Column) -> list[tuple[int, int]]:
    """Wherever the text gives that value, in any spelling."""
    wanted = key_of(value, column)
    if column.type != "text":
        found = mentions(text, column)
        return [(own.start, own.end) for own in found if wanted in (key_of(way, column) for way in own.readings)]
    places, letters = _spread(text)
    spans = []
    for match in re.finditer(re.escape(_letters(value) or "\0"), letters):
        start, end = places[match.start()], places[match.end() - 1] + 1
        end += value.endswith((".", ")", "）")) and text[end : end + 1] == value[-1]
        is_whole = is_word_boundary(text, start) and is_word_boundary(text, end) and "\n\n" not in text[start:end]
        if is_whole and key_of(text[start:end], column) == wanted:
            spans.append((start, end))
    return spans


@lru_cache(maxsize=1)
def _spread(text: str) -> tuple[list[int], str]:
    """The text's letters alone, with the place of each."""
    letters = {sign: _letters(sign) for sign in set(text)}
    return [place for place, sign in enumerate(text) for _ in letters[sign]], "".join(map(letters.__getitem__, text))


def parts_of(cell: Any, column: Column) -> list[str]:
    """What a cell lists, as text."""
    items = cell if isinstance(cell, list) else re.split("[;；\n]", text_of(cell)) if column.several else [cell]
    return list(filter(None, map(text_of, items)))


def text_of(cell: Any) -> str:
    """Without the apostrophe that kept it from being a formula."""
    if isinstance(cell, list):
        return SEPARATOR.join(map(text_of, cell))
    if isinstance(cell, float):
        return in_figures(Decimal(repr(cell)))
    text = "" if cell is None else str(cell).removesuffix(" 00:00:00")
    return on_one_line(re.sub(r"^'(?=\s*[=+\-@＝＋－＠])", "", text))


def readings_of(part: str, column: Column) -> tuple[str, ...]:
    """The values that a part of a cell may stand for. None if it is not of the column's type."""
    if column.type == "text" or (column.type == "date" and re.fullmatch(r"[12]\d{3}-(0[1-9]|1[0-2])", part)):
        return (part,)
    if column.type == "number" and re.fullmatch(r"-?\d+([.,]\d+)?E[+-]?\d\d?", part, re.IGNORECASE):
        return (in_figures(Decimal(part.replace(",", "."))),)
    found = mentions(narrowed(part), column)
    return found[0].readings if len(found) == 1 else ()
