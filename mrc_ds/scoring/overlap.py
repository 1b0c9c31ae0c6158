"""A score flatters a model that was trained on some of its questions, so it says how many those are."""

import logging
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from mrc_ds.data.examples import Example
from mrc_ds.runs.trained_on import digests_of
from mrc_ds.scoring.metrics import labelled

log = logging.getLogger(__name__)


def seen_among(examples: Sequence[Example], trained_on: np.ndarray) -> list[Example]:
    scored = labelled(examples) if len(trained_on) else []
    return list(compress(scored, np.isin(digests_of(example.texts for example in scored), trained_on)))


def overlap_mark(examples: Sequence[Example], trained_on: np.ndarray) -> Mapping[str, Any]:
    """What joins the metrics. It is empty if no question was seen."""
    return {"seen_in_training": len(seen)} if (seen := seen_among(examples, trained_on)) else {}


def warn_of_overlap(examples: Sequence[Example], trained_on: np.ndarray, name: str) -> None:
    if seen := seen_among(examples, trained_on):
        log.warning(
            "%d of the %d questions of %s are also in the training data, so its scores flatter the model. "
            "The first is %s.",
            *(len(seen), len(examples), name, seen[0].id),
        )
