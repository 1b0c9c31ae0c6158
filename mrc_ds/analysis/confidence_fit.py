"""Fits a model's confidence again for `tune`, and measures how well it holds."""

from typing import Any

import numpy as np

from mrc_ds.runs.spec import Calibration
from mrc_ds.scoring.calibration import Outcomes, fit, paired
from mrc_ds.scoring.confidence import chances

_BINS = 10
_FOLDS = 5


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy, in ten bins of equal width."""
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))


def calibrate(
    own: Outcomes, wrong: Outcomes, places: list[int], before: Calibration | None
) -> tuple[Calibration, dict[str, Any]]:
    """`wrong` has the questions at `places` in `own`. The new error is that of questions left out of the fit."""
    rows, right = paired(own, wrong, places)
    folds, held_out = np.tile(np.arange(len(places)) % _FOLDS, 2), np.zeros(len(right))
    for fold in range(_FOLDS):
        held_out[folds == fold] = chances(rows[folds == fold], fit(rows[folds != fold], right[folds != fold]))
    errors = {"before": calibration_error(chances(rows, before), right), "after": calibration_error(held_out, right)}
    return fit(rows, right), {"questions": len(places), "calibration_error": errors}
