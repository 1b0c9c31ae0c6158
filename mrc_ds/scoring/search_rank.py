"""How a search's score joins the reader's confidence, and the fit of that on labelled questions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from mrc_ds.runs.spec import SearchFit

_WEIGHTS = (4.0, 0.0, 1.0, 2.0, 3.0, 6.0, 8.0, 12.0, 16.0, 24.0)  # among equals, the first
_WORTH_A_PASSAGE = 0.05  # points of F1 that each further passage must give


def shortfalls(scores: Sequence[float | None]) -> list[float]:
    """How far each score lies below the best, from 0 to 1. Unless all passages have one, none counts."""
    known = [score for score in scores if score is not None]
    if len(known) < len(scores) or not known:
        return [0.0] * len(scores)
    best, floor = max(known), min(0.0, *known)
    return [(best - score) / (best - floor) if best > floor else 0.0 for score in known]


def _odds(confidence: Any, shortfall: Any, weight: float) -> Any:
    return logit(np.clip(confidence, 1e-9, 1 - 1e-9)) - weight * shortfall


def joined(confidence: float, shortfall: float, fit: SearchFit) -> float:
    return float(expit(fit.slope * _odds(confidence, shortfall, fit.weight) + fit.bias)) if confidence else 0.0


class Outcomes(NamedTuple):
    """[questions, passages], in the search's order: of the reader's best answer in each. A confidence of 0 is none."""

    confidence: np.ndarray
    shortfall: np.ndarray
    scores: np.ndarray  # [questions, passages, 2]: EM and F1
    blank_scores: np.ndarray  # [questions, 2]: those of giving no answer

    def chosen(self, fit: SearchFit) -> tuple[np.ndarray, np.ndarray]:
        """For each question, the log odds of its answer, and its scores."""
        odds = np.where(self.confidence > 0, _odds(self.confidence, self.shortfall, fit.weight), -np.inf)
        best, rows = odds[:, : fit.passages].argmax(axis=1), np.arange(len(odds))
        return odds[rows, best], np.where(
            np.isfinite(odds[rows, best])[:, None], self.scores[rows, best], self.blank_scores
        )

    def fitted(self) -> SearchFit:
        trials = (SearchFit(weight, count) for count in range(1, self.confidence.shape[1] + 1) for weight in _WEIGHTS)
        best = max(trials, key=lambda fit: 100 * self.chosen(fit)[1][:, 1].mean() - _WORTH_A_PASSAGE * fit.passages)
        odds, scores = self.chosen(best)
        odds, right = odds[np.isfinite(odds)], scores[np.isfinite(odds), 0]

        def loss(numbers: np.ndarray) -> float:
            """A logistic regression, drawn towards no change."""
            moved = numbers[0] * odds + numbers[1]
            return float((np.logaddexp(0, moved) - right * moved).sum() + (numbers[0] - 1) ** 2 + numbers[1] ** 2 / 8)

        slope, bias = minimize(loss, [1.0, 0.0], bounds=[(0.05, None), (None, None)]).x.tolist()
        return SearchFit(best.weight, best.passages, slope, bias)
