"""`mrc-ds tune` for the answers that `predict` found in a collection, or in other people's passages."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from mrc_ds.analysis.confidence_fit import calibration_error
from mrc_ds.runs.folder import ResultFolder
from mrc_ds.runs.spec import SearchFit
from mrc_ds.scoring.search_rank import log_odds, shortfalls
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import read_journal

_WEIGHTS = (SearchFit.weight, 0.0, 1.0, 2.0, 3.0, 4.0, 6.0, 12.0, 16.0, 24.0)  # among equals, the first
_WORTH_A_PASSAGE = 0.05  # points of F1 that each further passage must give


class Outcomes(NamedTuple):
    """[questions, passages], in the search's order: of the reader's best answer in each. A confidence of 0 is none."""

    confidence: np.ndarray
    shortfall: np.ndarray
    scores: np.ndarray  # [questions, passages, 2]: EM and F1
    blank_scores: np.ndarray  # [questions, 2]: those of giving no answer

    def chosen(self, fit: SearchFit) -> tuple[np.ndarray, np.ndarray]:
        """For each question, the log odds of its answer, and its scores."""
        odds = np.where(self.confidence > 0, log_odds(self.confidence, self.shortfall, fit.weight), -np.inf)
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


def fit_search(path: Path) -> tuple[SearchFit, dict[str, Any]]:
    """With a summary. Only as many passages can be judged as `predict` has read."""
    folder = ResultFolder(path)
    rows = [row for row in read_journal(folder.nbest) if "blank" in row]
    if not any(row["passages"] for row in rows):
        raise UserError(
            f"{path} has no labelled question with a passage. Run `mrc-ds predict` on questions with answers."
        )
    table = np.zeros((len(rows), max(len(row["passages"]) for row in rows), 4))
    for own, row in zip(table, rows, strict=True):
        passages = row["passages"]
        for place, (read, behind) in enumerate(
            zip(passages, shortfalls([p.get("score") for p in passages]), strict=True)
        ):
            own[place] = read["confidence"], behind, read["exact_match"], read["f1"]
    outcomes = Outcomes(table[..., 0], table[..., 1], table[..., 2:], np.array([row["blank"] for row in rows]))

    def figures(fit: SearchFit) -> dict[str, Any]:
        odds, scores = outcomes.chosen(fit)
        confidence, (exact_match, f1) = expit(fit.slope * odds + fit.bias), 100 * scores.mean(axis=0)
        error = calibration_error(confidence, scores[:, 0] * np.isfinite(odds))
        return asdict(fit) | {"exact_match": exact_match, "f1": f1, "calibration_error": error}

    fit = outcomes.fitted()
    return fit, {
        "before": figures(SearchFit(**folder.read_metrics()["search"])),
        "after": figures(fit),
        "tuned_on_this_set": True,
    }
