"""How a search's score joins the reader's confidence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, logit

from mrc_ds.runs.spec import SearchFit


def shortfalls(scores: Sequence[float | None]) -> list[float]:
    """How far each score lies below the best, from 0 to 1. Unless all passages have one, none counts."""
    known = [score for score in scores if score is not None]
    if len(known) < len(scores) or not known:
        return [0.0] * len(scores)
    best, floor = max(known), min(0.0, *known)
    return [(best - score) / (best - floor) if best > floor else 0.0 for score in known]


def log_odds(confidence: Any, shortfall: Any, weight: float) -> Any:
    return logit(np.clip(confidence, 1e-9, 1 - 1e-9)) - weight * shortfall


def joined(confidence: float, shortfall: float, fit: SearchFit) -> float:
    return float(expit(fit.slope * log_odds(confidence, shortfall, fit.weight) + fit.bias)) if confidence else 0.0
