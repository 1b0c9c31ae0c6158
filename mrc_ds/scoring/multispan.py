"""MultiSpanQA's metric (Li et al. 2022). An answer is a set of parts, and a data set is scored over all its parts."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np

from mrc_ds.scoring.rules import METRICS, Score


class Tally(NamedTuple):
    """One question's counts, which are summed over a set. No answer counts as one part, on either side."""

    predicted: float
    gold: float
    exact: float  # the parts that are on both sides
    predicted_overlap: float  # the sum over the predicted parts of the share of each that is in a gold one
    gold_overlap: float

    @classmethod
    def of(cls, parts: Sequence[str] | None, answers: Sequence[Sequence[str]]) -> "Tally":
        """Against the best of the alternative `answers`. `parts` is None where there is no prediction."""
        golds = [_normalised(answer) for answer in answers] or [[]]
        if parts is None:
            return cls(1, max(len(golds[0]), 1), 0, 0, 0)
        tallies = [cls._against(_normalised(parts), gold) for gold in golds]
        return max(tallies, key=lambda tally: tuple(f1_scores(np.array(tally))))

    @classmethod
    def _against(cls, predicted: list[str], gold: list[str]) -> "Tally":
        if not predicted or not gold:
            right = float(not predicted and not gold)
            return cls(len(predicted) or 1, len(gold) or 1, right, right, right)
        # With difflib's defaults, as the official scorer has them, although they skip common letters in long texts.
        shared = np.array([[SequenceMatcher(None, a, b).find_longest_match().size for b in predicted] for a in gold])
        overlaps = (
            sum(size / len(text) for size, text in zip(shared.max(axis).tolist(), side, strict=True) if size)
            for axis, side in enumerate((predicted, gold))
        )
        return cls(len(predicted), len(gold), len({*predicted} & {*gold}), *overlaps)

    @property
    def score(self) -> Score:
        """Of the question alone: whether all of its answer is right, and its overlap F1."""
        return Score(float(self.exact == self.predicted == self.gold), float(f1_scores(np.array(self))[1]))


def _normalised(parts: Sequence[str]) -> list[str]:
    return sorted({METRICS["squad"].normalise(part, "") for part in parts})


def precision_and_recall(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From summed tallies [..., 5]. Each is [..., 2]: exact, and by overlap."""
    return sums[..., [2, 3]] / sums[..., [0]], sums[..., [2, 4]] / sums[..., [1]]


def f1_scores(sums: np.ndarray) -> np.ndarray:
    precision, recall = precision_and_recall(sums)
    scores: np.ndarray = 2 * precision * recall / np.maximum(precision + recall, np.finfo(float).tiny)
    return scores
