"""Carried answers: the best spans in each translation become votes on the tokens of the target."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mrc_ds.data.windows.tokens import Tokens
from mrc_ds.data.windows.windower import Window
from mrc_ds.ops.alignment import Alignment
from mrc_ds.runs.logits import SPANS_THAT_VOTE, Votes
from mrc_ds.scoring.decoder import Answer


class Passage(NamedTuple):
    """A whole passage, put together again from its windows."""

    tokens: Tokens
    states: Tensor  # [tokens, h]

    @classmethod
    def of(cls, windows: Sequence[Window], states: Sequence[Tensor]) -> "Passage":
        """Where windows overlap, each counts by how far the token lies from its edges."""
        length = windows[-1].passage_rows.stop
        tokens = Tokens(*np.zeros((3, length), np.int32))
        sums, totals = (states[0].new_zeros(length, width, dtype=torch.float32) for width in (states[0].shape[1], 1))
        for window, own in zip(windows, states, strict=True):
            rows, places = window.passage_rows, torch.arange(1.0, len(window.char_starts) + 1, device=own.device)
            weights = torch.minimum(places, places.flip(0))[:, None]
            sums[rows] += weights * own[window.passage]
            totals[rows] += weights
            tokens.starts[rows], tokens.ends[rows] = window.char_starts, window.char_ends
        return cls(tokens, sums / totals)

    def span_between(self, start: int, end: int) -> slice | None:
        """The tokens that hold those characters. None for no answer, a yes or a no, which start at -1."""
        found = self.tokens.overlapping(start, end) if start >= 0 else None
        return found and slice(found[0], found[1] + 1)


class Vote(NamedTuple):
    """One translation's vote on one question."""

    shares: np.ndarray  # [the target's tokens, SPANS_THAT_VOTE]
    weights: np.ndarray  # [SPANS_THAT_VOTE]
    likeness: float


def vote(target: Passage, source: Passage, answers: Sequence[Answer]) -> Vote:
    """The best answers weigh by the softmax of their scores. One that is no span takes its weight out of the vote."""
    shares, weights = np.zeros((len(target.states), SPANS_THAT_VOTE), np.float32), np.zeros(SPANS_THAT_VOTE)
    if not len(target.states) or not len(source.states):
        return Vote(shares, weights, 0.0)
    alignment, best = Alignment(target.states, source.states), answers[:SPANS_THAT_VOTE]
    for number, answer in enumerate(best):
        if span := source.span_between(answer.start, answer.end):
            shares[:, number] = alignment.shares(span).cpu().numpy()
            weights[number] = answer.probability / sum(other.probability for other in best)
    return Vote(shares, weights, alignment.likeness())


def gather_votes(by_question: Sequence[Sequence[Vote]], windows: Sequence[tuple[int, slice]]) -> Votes:
    """`windows` has each target window's question, and its rows in the passage."""
    shape = len(by_question), max(map(len, by_question))
    weights, sizes = np.zeros((2, *shape, SPANS_THAT_VOTE), np.float32)
    likeness = np.full(shape, np.nan, np.float32)
    for question, votes in enumerate(by_question):
        for place, own in enumerate(votes):
            weights[question, place], likeness[question, place] = own.weights, own.likeness
            sizes[question, place] = own.shares.sum(0)
    shares = []
    for question, rows in windows:
        shares.append(np.zeros((rows.stop - rows.start, shape[1], SPANS_THAT_VOTE), np.float16))
        for place, own in enumerate(by_question[question]):
            shares[-1][:, place] = own.shares[rows]
    return Votes(np.concatenate(shares), weights, sizes, likeness)
