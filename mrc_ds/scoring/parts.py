"""From the tagging layer's logits to the parts of each question's answer. It needs no encoder and no torch."""

from collections.abc import Iterator, Sequence

import numpy as np

from mrc_ds.data.examples import NOWHERE
from mrc_ds.data.windows.tags import BEGINS, INSIDE, OUTSIDE
from mrc_ds.runs.logits import Logits
from mrc_ds.scoring.decoder import Answer
from mrc_ds.scoring.ranking import whole_words


def tagged_parts(logits: Logits, contexts: Sequence[str]) -> list[list[Answer]]:
    """For each question, its distinct parts in passage order. Where they are fewer than two, the list is empty."""
    if logits.tags is None:
        return [[] for _ in contexts]
    bounds = np.searchsorted(logits.window_question, np.arange(len(contexts) + 1))
    found = []
    for question, context in enumerate(contexts):
        rows = _central_rows(logits, range(*bounds[question : question + 2]))
        rows = rows[logits.char_ends[rows] > logits.char_starts[rows]]  # a blank cannot start or end a part
        odds = np.exp(logits.tags.logits[rows] - logits.tags.logits[rows].max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True)
        parts = _distinct(_parts(chances, logits.char_starts[rows], logits.char_ends[rows], context))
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


def _token_spans(chances: np.ndarray) -> Iterator[tuple[int, int]]:
    """A token is in a part if that is likelier than not, whichever of the two tags leads."""
    within = chances[:, OUTSIDE] < 0.5
    goes_on = within & np.append(False, within[:-1]) & (chances[:, INSIDE] >= chances[:, BEGINS])
    firsts, lasts = np.flatnonzero(within & ~goes_on), np.flatnonzero(within & ~np.append(goes_on[1:], False))
    return zip(firsts.tolist(), lasts.tolist(), strict=False)


def _parts(chances: np.ndarray, starts: np.ndarray, ends: np.ndarray, context: str) -> list[Answer]:
    """Widened to whole words. Two that then overlap are one."""
    spans: list[tuple[int, int]] = []
    for first, last in _token_spans(chances):
        start, end = whole_words(context, int(starts[first]), int(ends[last]))
        if spans and start < spans[-1][1]:
            start = spans.pop()[0]
        spans.append((start, end))
    parts = []
    for start, end in spans:
        chance = _chance(chances, int(np.searchsorted(ends, start, "right")), int(np.searchsorted(starts, end)))
        parts.append(Answer(context[start:end], start, end, float(np.log(max(chance, 1e-30))), chance, chance))
    return parts


def _chance(chances: np.ndarray, first: int, stop: int) -> float:
    """That just these tokens are a part: it begins at the first, goes on through the rest, and ends there.

    Neighbouring tokens err together, so the least likely of those steps stands for them all.
    """
    steps = [chances[first, BEGINS], *chances[first + 1 : stop, INSIDE], *(1 - chances[stop : stop + 1, INSIDE])]
    return float(min(steps))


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
