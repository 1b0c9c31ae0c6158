"""Cuts a document into passages of whole sentences."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from mrc_ds.data.passages import Passage
from mrc_ds.data.sentences import sentence_ends
from mrc_ds.data.words import UNSPACED
from mrc_ds.documents.document import Document

# About 200 tokens, so that a passage fits a window with its question. A character of an unspaced script counts as four.
PASSAGE_SIZE = 900
_UNSPACED = re.compile(f"[{UNSPACED}]")


def size_of(text: str) -> int:
    return len(text) + 3 * len(_UNSPACED.findall(text))


def passage_spans(text: str, size: int = PASSAGE_SIZE) -> Iterator[tuple[int, int]]:
    """Where each starts and ends. A sentence is cut only if it alone has over twice the size."""
    start = end = 0
    for cut in _cuts(text, 2 * size):
        if end > start and size_of(text[start:cut]) > size:
            yield from _visible(text, start, end)
            start = end
        end = cut
    yield from _visible(text, start, end)


def _cuts(text: str, longest: int) -> Iterator[int]:
    start = 0
    for end in sentence_ends(text)[1:]:
        while size_of(text[start:end][: longest + 1]) > longest:
            room = text[start : start + longest]
            room = room[: len(room) * longest // size_of(room) // 2]
            gaps = (list(re.finditer(marks, room)) for marks in (r"\n|[;；]", r"[,，、]\D", r"\s"))
            start += next((own[-1].start() + 1 for own in gaps if own and own[-1].start() > len(room) / 4), len(room))
            yield start
        yield (start := end)


def _visible(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    if found := re.compile(r"\S(.*\S)?", re.DOTALL).search(text, start, end):
        yield found.span()


def passages_of(name: str, document: Document) -> Iterator[Passage]:
    starts = document.starts or [0, *(found.end() for found in re.finditer("\n", document.text))]
    names = document.names or range(1, len(starts) + 1)
    for number, (start, end) in enumerate(passage_spans(document.text), 1):
        inside = range(bisect_right(starts, start) - 1, bisect_left(starts, end))
        lines = tuple((max(starts[place] - start, 0), names[place]) for place in inside)
        yield Passage(document.text[start:end], f"{name}#{number}", file=name, lines=lines, offset=start)
