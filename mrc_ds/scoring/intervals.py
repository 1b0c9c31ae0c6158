"""How sure a difference between two sets of answers is, by a paired bootstrap."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from scipy import stats

from mrc_ds.data.examples import Example
from mrc_ds.scoring.metrics import Prediction, Score, Scorer, labelled


def interval_between(
    examples: Sequence[Example], a: Mapping[str, Prediction], b: Mapping[str, Prediction], scorer: Scorer
) -> dict[str, list[float]] | None:
    """`gain_interval` for one set of predictions on each side."""
    examples = labelled(examples)
    tallies = [np.array([[scorer.tally(example, side[example.id]) for example in examples]]) for side in (a, b)]
    return gain_interval(examples, tallies, scorer)


def gain_interval(
    examples: Sequence[Example], tallies: Sequence[np.ndarray], scorer: Scorer, resamples: int = 10000, seed: int = 0
) -> dict[str, list[float]] | None:
    """The 95 % interval of B less A, in EM and F1. `tallies` has those of A and B, each [seeds, questions, tally].

    It resamples whole passages, as the questions on one passage are not independent. One passage gives no interval.
    """
    numbers: dict[str, int] = {}
    passage = np.array([numbers.setdefault(example.context, len(numbers)) for example in examples])
    if len(numbers) < 2:
        return None
    sizes = np.bincount(passage)
    sums = [np.apply_along_axis(partial(np.bincount, passage), 1, side) for side in tallies]  # [seeds, passages, tally]

    def gain(drawn: np.ndarray, axis: int) -> np.ndarray:
        """From the passages of each resample [..., passages] to the difference in its EM and F1 [2, ...]."""
        times = np.apply_along_axis(np.bincount, axis, drawn.astype(int), minlength=len(sizes))
        times = times.reshape(-1, len(sizes)).astype(float)  # how often each resample has each passage
        a, b = (scorer.totals(times @ side, (times @ sizes)[:, None]).mean(axis=0) for side in sums)
        found: np.ndarray = (b - a).round(9).T.reshape(2, *drawn.shape[:-1])
        return found

    passages, rng = np.arange(len(sizes)), np.random.default_rng(seed)
    result = stats.bootstrap((passages,), gain, method="percentile", n_resamples=resamples, batch=200, rng=rng)
    return dict(zip(Score._fields, np.transpose(result.confidence_interval).tolist(), strict=True))
