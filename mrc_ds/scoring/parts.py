"""From the tagging layer's logits to the parts of each question's answer. It needs no encoder and no torch."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from mrc_ds.data.examples import NOWHERE
from mrc_ds.runs.logits import Logits
from mrc_ds.scoring.decoder import Answer
from mrc_ds.scoring.ranking import whole_words
from mrc_ds.scoring.tags import token_spans


def tagged_parts(logits: Logits, contexts: Sequence[str]) -> list[list[Answer]]:
    """For each question, its distinct parts in passage order. Where they are fewer than two, the list is empty."""
    if logits.tags is None:
        return [[] for _ in contexts]
    bounds = np.searchsorted(logits.window_question, np.arange(len(contexts) + 1))
    found = []
    for question, context in enumerate(contexts):
        rows = _central_rows(logits, range(*bounds[question : question + 2]))
        rows = rows[logits.char_ends[rows] > logits.char_starts[rows]]  # a blank cannot start or end a part
        spans = token_spans(logits.tags.logits[rows], logits.spans[rows, 1])
        parts = _distinct(_in_whole_words(spans, logits.char_starts[rows], logits.char_ends[rows], context))
        found.append(parts if len(parts) > 1 else [])
    return found


def _central_rows(logits: Logits, windows: range) -> np.ndarray:
    """Each of a passage's tokens once, in order, from the window in which it has most text on both sides."""
    assert logits.tags is not None
    rows, places, margins = [], [], []
    for window in windows:
        own = np.arange(*logits.window_offsets[window : window + 2])
        before = np.arange(len(own))
        rows.append(own)
        places.append(logits.tags.first_tokens[window] + before)
        margins.append(np.minimum(before, before[::-1]))
    place = np.concatenate(places)
    order = np.lexsort((-np.concatenate(margins), place))
    return np.concatenate(rows)[order[np.unique(place[order], return_index=True)[1]]]


def _in_whole_words(
    spans: Iterable[tuple[int, int, float]], starts: np.ndarray, ends: np.ndarray, context: str
) -> list[Answer]:
    """Two parts that overlap once they are widened are one."""
    parts: list[Answer] = []
    for first, last, chance in spans:
        start, end = whole_words(context, int(starts[first]), int(ends[last]))
        if parts and start < parts[-1].end:
            earlier = parts.pop()
            start, chance = earlier.start, min(chance, earlier.confidence)
        parts.append(Answer(context[start:end], start, end, math.log(chance), chance, chance))
    return parts


def _distinct(parts: list[Answer]) -> list[Answer]:
    """A text that is tagged in several places is given once, from the place where it is likeliest."""
    best: dict[str, Answer] = {}
    for part in sorted(parts, key=lambda part: -part.confidence):
        if any(map(str.isalnum, part.text)):  # a stray comma is no part
            best.setdefault(" ".join(part.text.casefold().split()), part)
    return sorted(best.values(), key=lambda part: part.start)


def whole_answer(first: Answer, tagged: list[Answer]) -> list[Answer]:
    """`first` is the span layer's choice. No answer, a yes and a no stand, whatever the tagger has found."""
    if not first.text:
        return []
    return tagged if tagged and first.start != NOWHERE else [first]
