"""Finds an answer in its passage when the file's offset is missing or counts something other than code points."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from mrc_ds.data.examples import NOWHERE, Reference

INVISIBLE = "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\u00ad"
_INVISIBLE = re.compile(f"[{INVISIBLE}]")
_VISIBLE = re.compile(rf"[^\s{INVISIBLE}]")
# How long other tools think a piece of text is.
_MISCOUNTS: dict[str, Callable[[str], int]] = {
    "offset counted UTF-16 units": lambda text: len(text.encode("utf-16-le")) // 2,
    "offset counted bytes": lambda text: len(text.encode()),
    "offset ignored carriage returns": lambda text: len(text) - text.count("\r"),
    "offset counted carriage returns": lambda text: len(text) + text.count("\n") - text.count("\r"),
    "offset ignored zero-width characters": lambda text: len(_INVISIBLE.sub("", text)),
    "offset counted composed accents": lambda text: _normal_length("NFC", text),
    "offset counted decomposed accents": lambda text: _normal_length("NFD", text),
}
_PIECE = 256  # characters that are normalized at once
_STRIDE = 4096
_BOUNDARY = "\ud800"  # half of a surrogate pair, which no passage holds

Span = tuple[int, int]


def visible_span(text: str) -> Span:
    """What is left of `text` without the blanks and zero-width characters around it."""
    first, last = _VISIBLE.search(text), _VISIBLE.search(text[::-1])
    return (first.start(), len(text) - last.start()) if first and last else (0, 0)


def is_blank(text: str) -> bool:
    return not _VISIBLE.search(text)


def locate(context: str, answer: str, start: int | None) -> tuple[Reference, str | None]:
    """The answer as a slice of the passage, and the mend that this took, if any."""
    first, last = visible_span(answer)
    text, start = answer[first:last], None if start is None or start < 0 else start
    if start is not None:
        for offset in (start + first, start):
            if context.startswith(text, offset):
                return Reference(text, offset), None if text == answer else "blanks around the answer"
    loose = text not in context
    search = _loose_search(context, text) if loose else _Search(context, text, range(len(context)))
    span = search.first_from(0)
    if span is None:
        return Reference(text, NOWHERE), None
    if start is None:
        mend = "no offset: guessed the first place" if search.first_from(span[0] + 1) else "no offset: found"
    else:
        span, mend = _explained(context, search, start + first)
    return Reference(context[slice(*span)], span[0]), "answer spelt with other accents or blanks" if loose else mend


class _Search(NamedTuple):
    """Finds one occurrence at a time. Listing them all takes quadratic time in a long run of one character."""

    text: str
    wanted: str
    offsets: Sequence[int]  # in the passage, of each character of `text`

    def first_from(self, offset: int) -> Span | None:
        return self._span(self.text.find(self.wanted, bisect_left(self.offsets, offset)))

    def last_before(self, offset: int) -> Span | None:
        before = self.text[: bisect_left(self.offsets, offset) + len(self.wanted) - 1]
        back = before[::-1].find(self.wanted[::-1])  # unlike `find`, `rfind` can take quadratic time
        return self._span(len(before) - back - len(self.wanted) if back >= 0 else -1)

    def _span(self, at: int) -> Span | None:
        length = len(self.wanted.removesuffix(_BOUNDARY))
        return (self.offsets[at], self.offsets[at + length - 1] + 1) if at >= 0 and length else None


def _explained(context: str, search: _Search, start: int) -> tuple[Span, str]:
    """The occurrence that a known miscount explains, else the nearest."""
    for mend, length in _MISCOUNTS.items():
        span = search.first_from(_offset_counted_as(start, context, length))
        if span and length(context[: span[0]]) == start:
            return span, mend
    unindented = start + len(context) - len(context.lstrip())
    if (span := search.first_from(unindented)) and span[0] == unindented:
        return span, "offset ignored leading blanks"
    around = filter(None, (search.last_before(start), search.first_from(start)))
    return min(around, key=lambda span: abs(span[0] - start)), "wrong offset: took the nearest place"


def _offset_counted_as(count: int, context: str, length: Callable[[str], int]) -> int:
    """The first offset before which `length` counts at least `count`."""
    low = counted = 0
    while low + _STRIDE < len(context):  # stride close to it first, so that each character is counted about once
        end = _piece_end(context, low + _STRIDE)
        if (further := counted + length(context[low:end])) >= count:
            break
        low, counted = end, further
    near = context[low : low + 2 * _STRIDE]
    return low + bisect_left(range(len(near)), count - counted, key=lambda offset: length(near[:offset]))


def _normal_length(form: Any, text: str) -> int:
    """Piece by piece, as Python takes quadratic time to sort a run of accents."""
    length = start = 0
    while start < len(text):
        end = _piece_end(text, start + _PIECE)
        length, start = length + len(unicodedata.normalize(form, text[start:end])), end
    return length


def _piece_end(text: str, end: int) -> int:
    """A little later, if that keeps a letter with its accents, or a decomposed Hangul syllable whole."""
    for at, character in enumerate(text[end : end + 8], end):
        if not unicodedata.category(character).startswith("M") and not "\u1160" <= character <= "\u11ff":
            return at
    return end + 8


def _loose_search(context: str, text: str) -> _Search:
    folded, offsets = _folded(context)
    return _Search(folded, _folded(text)[0], offsets)


@lru_cache(maxsize=8)
def _folded(text: str) -> tuple[str, list[int]]:
    """Decomposed, with single spaces and nothing invisible; and where each of its characters came from.

    A boundary stands before each letter and at the end, so that a search for e does not find the start of é.
    """
    characters: list[str] = []
    offsets: list[int] = []
    for index, character in enumerate(text):
        if character in INVISIBLE or (character.isspace() and characters[-1:] == [" "]):
            continue
        for part in " " if character.isspace() else unicodedata.normalize("NFD", character):
            marked = part if unicodedata.combining(part) else _BOUNDARY + part
            characters += marked
            offsets += [index] * len(marked)
    return "".join(characters) + _BOUNDARY, [*offsets, len(text)]
