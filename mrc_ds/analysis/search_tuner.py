"""`mrc-ds tune` for the answers that `predict` found in a collection, or in other people's passages."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from mrc_ds.analysis.confidence_fit import calibration_error
from mrc_ds.runs.folder import ResultFolder
from mrc_ds.runs.spec import SearchFit
from mrc_ds.scoring.search_rank import Outcomes, shortfalls
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import read_journal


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
