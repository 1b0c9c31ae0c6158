"""Finds an answer in its passage when the file's offset is missing or counts something other than code points."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from mrc_ds.data.examples import NOWHERE, Reference
from mrc_ds.data.words import Cut, cut_at, worst_cut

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
_MOST_OVERLAP = 8  # occurrences that may share a character
_BOUNDARY = "\ud800"  # half of a surrogate pair, which no passage holds

Span = tuple[int, int]


def visible_span(text: str) -> Span:
    """What is left of `text` without the blanks and zero-width characters around it."""
    first, last = _VISIBLE.search(text), _VISIBLE.search(text[::-1])
    return (first.start(), len(text) - last.start()) if first and last else (0, 0)


def is_blank(text: str) -> bool:
    return not _VISIBLE.search(text)


def locate(context: str, answer: str, start: int | None) -> tuple[Reference, str | None]:
    """The answer as a slice of the passage, and the mend that this took, if any.

    An offset that points at the answer is believed. A search takes a whole word or number before a part of a word,
    and never a part of a number.
    """
    first, last = visible_span(answer)
    text, start = answer[first:last], None if start is None or start < 0 else start
    if start is not None:
        for offset in (start + first, start):
            if context.startswith(text, offset):
                return Reference(text, offset), None if text == answer else "blanks around the answer"
    cut = partial(worst_cut, context)
    may_differ = text not in context or not (text.isascii() and text.isalnum())
    for allowed in (Cut.NOTHING, Cut.WORD):
        for loose in (False, True) if may_differ else (False,):
            searched, origins = _folded(context) if loose else (context, range(len(context)))
            search = _Search(searched, origins, _folded(text)[0] if loose else text, cut, allowed)
            if not (places := list(islice(search.onwards(0), 2))):
                continue
            if start is None:
                span, mend = places[0], "no offset: guessed the first place" if places[1:] else "no offset: found"
            else:
                span, mend = _explained(context, search, start + first)
            found = Reference(context[slice(*span)], span[0])
            return found, "answer spelt with other accents or blanks" if loose else mend
    return Reference(text, NOWHERE), None


def locate_span(context: str, start: int, end: int) -> tuple[Reference, str | None] | None:
    """For offsets without a text to check them by. None if they seem to be those of another version of the passage.

    People mark whole words, so where a span cuts one, a miscount that makes it whole is the likelier reading.
    """

    def loose_ends(start: int, end: int) -> int:
        return sum(
            bool(cut_at(context, at)) or is_blank(context[inside : inside + 1])
            for at, inside in ((start, start), (end, end - 1))
        )

    if worst_cut(context, start, end):
        indent = len(context) - len(context.lstrip())
        readings = {"offset ignored leading blanks": (start + indent, end + indent)} | {
            mend: (_offset_counted_as(start, context, length), _offset_counted_as(end, context, length))
            for mend, length in _MISCOUNTS.items()
            if end <= length(context)
        }
        for mend, (first, last) in readings.items():
            if first < last <= len(context) and not loose_ends(first, last):
                return Reference(context[first:last], first), mend
        if loose_ends(start, end) == 2:
            return None
    return locate(context, context[start:end], start)


class _Search(NamedTuple):
    """Finds the occurrences whose `cut` is no worse than `allowed`, one at a time."""

    text: str
    offsets: Sequence[int]  # in the passage, of each character of `text`
    wanted: str
    cut: Callable[[int, int], Cut]
    allowed: Cut

    def onwards(self, offset: int) -> Iterator[Span]:
        return self._spans(_occurrences(self.text, self.wanted, bisect_left(self.offsets, offset)))

    def backwards(self, offset: int) -> Iterator[Span]:
        """Searches the reversed text, as `rfind`, unlike `find`, can take quadratic time."""
        before = self.text[: bisect_left(self.offsets, offset) + len(self.wanted) - 1]
        last = len(before) - len(self.wanted)
        return self._spans(last - at for at in _occurrences(before[::-1], self.wanted[::-1], 0))

    def _spans(self, places: Iterable[int]) -> Iterator[Span]:
        length = len(self.wanted.removesuffix(_BOUNDARY))
        spans = ((self.offsets[at], self.offsets[at + length - 1] + 1) for at in (places if length else ()))
        return (span for span in spans if self.cut(*span) <= self.allowed)


def _occurrences(text: str, wanted: str, start: int) -> Iterator[int]:
    """Gives up only in a long run of one character, where they overlap and listing all would take quadratic time."""
    for _ in range(_MOST_OVERLAP * (len(text) // len(wanted) + 1)):
        if (start := text.find(wanted, start)) < 0:
            return
        yield start
        start += 1


def _explained(context: str, search: _Search, start: int) -> tuple[Span, str]:
    """The occurrence that a known miscount explains, else the nearest."""
    for mend, length in _MISCOUNTS.items():
        span = next(search.onwards(_offset_counted_as(start, context, length)), None)
        if span and length(context[: span[0]]) == start:
            return span, mend
    unindented = start + len(context) - len(context.lstrip())
    if (span := next(search.onwards(unindented), None)) and span[0] == unindented:
        return span, "offset ignored leading blanks"
    around = (*islice(search.backwards(start), 1), *islice(search.onwards(start), 1), next(search.onwards(0)))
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
