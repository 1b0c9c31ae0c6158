"""Reads the tagging layer's logits, token by token."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from mrc_ds.data.windows.tags import BEGINS, INSIDE, OUTSIDE
from mrc_ds.runs.logits import Logits

LEAST_CHANCE = 1 / 3  # with which a token begins a part: more than an even share among the three tags


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    found: np.ndarray = logits - np.logaddexp.reduce(logits.astype(float), axis=-1, keepdims=True)
    return found


def _beginnings(log_chances: np.ndarray) -> np.ndarray:
    return np.flatnonzero(log_chances[:, BEGINS] > np.maximum(log_chances[:, INSIDE], np.log(LEAST_CHANCE)))


def most_parts_in_a_window(logits: Logits) -> np.ndarray:
    """For each question, and at least 1."""
    most = np.ones(len(logits.ids))
    if logits.tags:
        counts = np.diff(np.searchsorted(_beginnings(_log_softmax(logits.tags.logits)), logits.window_offsets))
        np.maximum.at(most, logits.window_question, counts)
    return most


def token_spans(tags: np.ndarray, end_logits: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Each part's first and last token, and the chance that it both begins and ends there.

    Taking each token's likeliest tag would cut parts short, as a tagger that has seen few labels is much surer of where
    a part begins than of how far it goes. The span layer has learnt the ends of the same parts, so the two choose the
    end together, from the tokens before the next beginning.
    """
    log_chances = _log_softmax(tags)
    begins = log_chances[:, BEGINS]
    odds_of_inside = log_chances[:, INSIDE] - np.logaddexp(begins, log_chances[:, OUTSIDE])
    for first, stop in pairwise([*_beginnings(log_chances).tolist(), len(tags)]):
        as_last = _log_softmax(end_logits[first:stop] + np.append(0, odds_of_inside[first + 1 : stop].cumsum()))
        yield first, first + int(as_last.argmax()), float(np.exp(begins[first] + as_last.max()))
