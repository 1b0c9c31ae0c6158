"""Did it help? Paired tests of two systems on the same questions. Every difference is B less A."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from mrc_ds.analysis.comparison_text import as_text
from mrc_ds.analysis.decodings import Predictions, differences, typical
from mrc_ds.data.examples import Example
from mrc_ds.scoring.intervals import gain_interval
from mrc_ds.scoring.metrics import Prediction, Scorer, labelled, texts_of
from mrc_ds.settings.groups import MetricSettings
from mrc_ds.system.errors import UserError

__all__ = ["as_text", "compare", "compare_predictions"]

_KEYS = ("exact_match", "f1")
Texts = Sequence[dict[str, Prediction]]  # for each seed, its answers by question id


def compare(
    examples: Sequence[Example],
    files_a: Sequence[str],
    files_b: Sequence[str],
    settings: MetricSettings,
    *,
    resamples: int,
    seed: int,
) -> dict[str, Any]:
    """With several seeds a side, each question's score is its mean over them."""
    if resamples < 100 or seed < 0 or not files_a or not files_b:
        raise UserError("Name a prediction file for each side, with --resamples at least 100 and --seed at least 0.")
    scorer = Scorer.for_data(examples, settings)
    a, b = ([Predictions.read(Path(path), examples) for path in files] for files in (files_a, files_b))
    return compare_predictions(examples, a, b, scorer, resamples=resamples, seed=seed)


def compare_predictions(
    examples: Sequence[Example],
    a: Sequence[Predictions],
    b: Sequence[Predictions],
    scorer: Scorer,
    *,
    resamples: int = 10000,
    seed: int = 0,
) -> dict[str, Any]:
    """The figures for the predictions as they are, and under `decoding` those with both sides decoded alike."""
    examples = labelled(examples)

    @cache
    def measured(question: int, texts: tuple[str, ...] | None) -> tuple[float, ...]:
        """Its exact match, and then its tally."""
        return scorer.score(examples[question], texts).exact_match, *scorer.tally(examples[question], texts)

    def rows(run: dict[str, Prediction]) -> list[tuple[float, ...]]:
        return [measured(n, tuple(texts_of(run[e.id])) if e.id in run else None) for n, e in enumerate(examples)]

    def figures(*sides: Texts) -> dict[str, Any]:
        return _figures(examples, sides, [np.array(list(map(rows, side))) for side in sides], scorer, resamples, seed)

    return {
        "metric": scorer.metric,
        "total": len(examples),
        **figures([run.texts for run in a], [run.texts for run in b]),
        "decoding": _decoding(a, b, figures),
        "seen_in_training": {side: max(run.seen_in_training for run in runs) for side, runs in (("a", a), ("b", b))},
    } | ({"model_labelled": written} if (written := sum(bool(own.written_by) for own in examples)) else {})


def _decoding(
    a: Sequence[Predictions], b: Sequence[Predictions], figures: Callable[[Texts, Texts], dict[str, Any]]
) -> dict[str, Any]:
    """A decoding can favour either side, so both are decoded as A was, and then as B was."""
    different, unknown = differences(a, b), [str(run.path) for run in (*a, *b) if run.decoding is None]
    alike: list[dict[str, Any]] = []
    obstacles = []
    for side, runs in (("a", a), ("b", b)) if different and not unknown else ():
        pattern = typical(runs)
        assert pattern.decoding is not None
        answers = pattern.decoding.values()
        if any(done["answers"] == answers for done in alike):
            continue
        try:
            texts_a, texts_b = ([run.decoded_as(pattern) for run in seeds] for seeds in (a, b))
        except UserError as error:  # the logits are gone or do not suffice, but the predictions still stand
            obstacles.append({"as": side, "cause": str(error)})
        else:
            alike.append({"as": side, "answers": answers, **figures(texts_a, texts_b)})
    return {"differences": different, "unknown": unknown, "alike": alike, "obstacles": obstacles}


def _figures(
    examples: Sequence[Example],
    sides: Sequence[Texts],
    rows: Sequence[np.ndarray],
    scorer: Scorer,
    resamples: int,
    seed: int,
) -> dict[str, Any]:
    """Each side's `rows` are [seeds, questions, 1 + a tally], and begin with the question's exact match."""
    gains = (rows[1][..., 0].mean(axis=0) - rows[0][..., 0].mean(axis=0)).round(9)
    tallies = [side[..., 1:] for side in rows]
    a, b = (scorer.totals(side.sum(axis=1), len(examples)) for side in tallies)  # [seeds, 2]
    fixed, broken = ([e.id for e, gain in zip(examples, gains, strict=True) if gain * sign > 0] for sign in (1, -1))
    changed = len(fixed) + len(broken)
    found: dict[str, Any] = {
        "a": _side(a, sides[0], examples),
        "b": _side(b, sides[1], examples),
        "difference": dict(zip(_KEYS, (b.mean(axis=0) - a.mean(axis=0)).tolist(), strict=True)),
        "interval_95": gain_interval(examples, tallies, scorer, resamples, seed),
        # McNemar's exact test: were the systems equal, each changed question would be a coin's toss.
        "mcnemar_p": float(stats.binomtest(len(fixed), changed).pvalue) if changed else 1.0,
        "fixed": fixed,
        "broken": broken,
    }
    if len(a) > 1 and len(b) > 1:
        runs = zip(a.T, b.T, strict=True)
        found["seeds_welch_p"] = {key: _welch(*pair) for key, pair in zip(_KEYS, runs, strict=True)}
    return found


def _side(by_seed: np.ndarray, runs: Texts, examples: Sequence[Example]) -> dict[str, Any]:
    side: dict[str, Any] = {**dict(zip(_KEYS, by_seed.mean(axis=0).tolist(), strict=True)), "seeds": len(runs)}
    side["missing"] = max(sum(example.id not in run for example in examples) for run in runs)
    if len(runs) > 1:
        side["deviation"] = dict(zip(_KEYS, by_seed.std(axis=0, ddof=1).tolist(), strict=True))
    return side


def _welch(a: np.ndarray, b: np.ndarray) -> float | None:
    """From means and deviations, as `ttest_ind` prints a warning when one side's seeds all score the same."""
    if not np.ptp(a) and not np.ptp(b):
        return None
    summaries = [value for side in (b, a) for value in (side.mean(), side.std(ddof=1), len(side))]
    return float(stats.ttest_ind_from_stats(*summaries, equal_var=False).pvalue)
