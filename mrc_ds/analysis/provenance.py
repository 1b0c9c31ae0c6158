"""Whether a model is the one that wrote a folder's logits."""

from collections.abc import Callable

import numpy as np

from mrc_ds.answering.reader import Reader
from mrc_ds.runs.logits import Logits
from mrc_ds.scoring.results import StoredResults

_QUESTIONS_READ_AGAIN = 4
_MOST_DIFFERENCE = 0.1  # as a share of the logits' spread. Half precision stays well below it


def wrote(saved: StoredResults, digest: str | None, reader: Callable[[], Reader]) -> bool:
    """`digest` is the model's. The logits of earlier releases name no model, so it reads a few questions again."""
    return saved.logits.model == digest if saved.logits.model else _repeats(saved, reader())


def _repeats(saved: StoredResults, reader: Reader) -> bool:
    """On the shortest passages, whose windows depend least on the settings that `predict` was given."""
    sizes = np.bincount(saved.logits.window_question, np.diff(saved.logits.window_offsets))
    places = [place for place in np.argsort(sizes, kind="stable").tolist() if sizes[place] > 1][:_QUESTIONS_READ_AGAIN]
    again = reader.logits([saved.examples[place] for place in places]) if places else None
    pairs = []
    for number, place in enumerate(places):
        assert again is not None
        old, new = _tokens(saved.logits, place), _tokens(again, number)
        old_starts, new_starts = saved.logits.char_starts[old], again.char_starts[new]
        if not np.array_equal(np.unique(old_starts), np.unique(new_starts)):
            return False  # another tokenizer
        if np.array_equal(old_starts, new_starts):
            pairs.append((saved.logits.spans[old], again.spans[new]))
    if not pairs:
        return False  # they were read in other windows, so nothing shows that they are this model's
    before, now = map(np.concatenate, zip(*pairs, strict=True))
    return bool(np.abs(before - now).mean() <= _MOST_DIFFERENCE * before.std())


def _tokens(logits: Logits, question: int) -> slice:
    return slice(*logits.window_offsets[np.searchsorted(logits.window_question, [question, question + 1])])
