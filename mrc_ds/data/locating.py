"""Finds an answer in its passage when the file's offset is missing or counts something other than code points."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache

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
    "offset counted composed accents": lambda text: len(unicodedata.normalize("NFC", text)),
    "offset counted decomposed accents": lambda text: len(unicodedata.normalize("NFD", text)),
}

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
    spans = _occurrences(context, text)
    loose = not spans
    spans = spans or _loose_occurrences(context, text)
    if not spans:
        return Reference(text, NOWHERE), None
    if start is None:
        (begin, end), mend = spans[0], "no offset: found" if len(spans) == 1 else "no offset: guessed the first place"
    else:
        (begin, end), mend = _explained(context, spans, start + first)
    return Reference(context[begin:end], begin), "answer spelt with other accents or blanks" if loose else mend


def _occurrences(context: str, text: str) -> list[Span]:
    spans, at = [], context.find(text)
    while at >= 0:
        spans.append((at, at + len(text)))
        at = context.find(text, at + 1)
    return spans


def _explained(context: str, spans: list[Span], start: int) -> tuple[Span, str]:
    """The occurrence that a known miscount explains, else the nearest."""
    for mend, length in _MISCOUNTS.items():
        counted = previous = 0
        for span in spans:
            counted += length(context[previous : span[0]])
            previous = span[0]
            if counted == start:
                return span, mend
    unindented = start + len(context) - len(context.lstrip())
    if span_after_blanks := next((span for span in spans if span[0] == unindented), None):
        return span_after_blanks, "offset ignored leading blanks"
    return min(spans, key=lambda span: abs(span[0] - start)), "wrong offset: took the nearest place"


def _loose_occurrences(context: str, text: str) -> list[Span]:
    folded, origins = _folded(context)
    needle = _folded(text)[0]
    spans = _occurrences(folded, needle) if needle else []
    whole = [(a, b) for a, b in spans if b == len(folded) or not unicodedata.combining(folded[b])]  # e is not é
    return [(origins[begin], origins[end - 1] + 1) for begin, end in whole]


@lru_cache(maxsize=8)
def _folded(text: str) -> tuple[str, list[int]]:
    """Decomposed, with single spaces and nothing invisible; and where each of its characters came from."""
    characters: list[str] = []
    origins: list[int] = []
    for index, character in enumerate(text):
        if character in INVISIBLE or (character.isspace() and characters[-1:] == [" "]):
            continue
        parts = " " if character.isspace() else unicodedata.normalize("NFD", character)
        characters += parts
        origins += [index] * len(parts)
    return "".join(characters), origins
