"""What a span of the target gains from the answers that were carried over from its translations."""

from typing import NamedTuple

import numpy as np

from mrc_ds.runs.logits import Logits
from mrc_ds.settings.groups import AnswerSettings


class Ballot(NamedTuple):
    """The K votes on each of some windows, whose tokens are padded to the longest."""

    sums: np.ndarray  # [windows, longest + 1, K]: the running sum of r
    weights: np.ndarray  # [windows, K], times --xlrc_carry_weight
    sizes: np.ndarray  # [windows, K]

    @classmethod
    def of(cls, logits: Logits, settings: AnswerSettings, questions: np.ndarray, rows: np.ndarray) -> "Ballot | None":
        """None if nothing votes. A question's translations that are like enough share one vote equally."""
        votes = logits.votes
        if votes is None or not settings.xlrc_carry:
            return None
        trusted = votes.likeness[questions] >= settings.xlrc_carry_floor
        share = settings.xlrc_carry_weight * trusted / np.maximum(trusted.sum(axis=1, keepdims=True), 1)
        weights = (votes.weights[questions] * share[:, :, None]).reshape(len(rows), -1)
        if not weights.any():
            return None
        sums = votes.shares[rows].reshape(*rows.shape, -1).cumsum(axis=1, dtype=np.float32)
        return cls(np.pad(sums, ((0, 0), (1, 0), (0, 0))), weights, votes.sizes[questions].reshape(weights.shape))

    def gains(self, window: np.ndarray | int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """A span of n tokens agrees with a vote by 2 · (Σ of r over the span) / (n + Σ r)."""
        inside = self.sums[window, right + 1] - self.sums[window, left]
        agreement = 2 * inside / ((right + 1 - left)[:, None] + self.sizes[window])
        gains: np.ndarray = (agreement * self.weights[window]).sum(axis=1)
        return gains

    def best_spans(self, start: np.ndarray, end: np.ndarray, count: int, longest: int) -> np.ndarray:
        """[3, spans]: the window, first and last token of each window's best spans once their gains are added."""
        places = np.arange(start.shape[1])
        left, right = np.nonzero((places >= places[:, None]) & (places < places[:, None] + longest))
        found = []
        for window in np.flatnonzero(self.weights.any(axis=1)).tolist():
            scores = start[window, left] + end[window, right] + self.gains(window, left, right)
            best = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
            best = best[np.isfinite(scores[best])]
            found.append([np.full(len(best), window), left[best], right[best]])
        return np.concatenate(found, axis=1)
