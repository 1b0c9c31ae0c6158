"""Did it help? Paired tests of two systems on the same questions. Every difference is B less A."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from mrc_ds.data.examples import Example
from mrc_ds.runs.tables import table
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import read_predictions
from mrc_ds.settings.groups import MetricSettings
from mrc_ds.system.errors import UserError

_KEYS = ("exact_match", "f1")
_SHOWN = 10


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
    sides = [[read_predictions(Path(path), examples) for path in files] for files in (files_a, files_b)]
    a, b = (100 * np.array([scorer.scores(examples, run) for run in side]) for side in sides)  # [seeds, questions, 2]
    gains = (b.mean(axis=0) - a.mean(axis=0)).round(9)
    fixed, broken = (
        [e.id for e, gain in zip(examples, gains[:, 0], strict=True) if gain * sign > 0] for sign in (1, -1)
    )
    changed = len(fixed) + len(broken)
    found = {
        "metric": scorer.metric,
        "total": len(examples),
        "a": _side(a, sides[0], examples),
        "b": _side(b, sides[1], examples),
        "difference": dict(zip(_KEYS, (b.mean(axis=(0, 1)) - a.mean(axis=(0, 1))).tolist(), strict=True)),
        "interval_95": _bootstrap(examples, gains, resamples, seed),
        # McNemar's exact test: were the systems equal, each changed question would be a coin's toss.
        "mcnemar_p": float(stats.binomtest(len(fixed), changed).pvalue) if changed else 1.0,
        "fixed": fixed,
        "broken": broken,
    }
    if len(a) > 1 and len(b) > 1:
        runs = zip(a.mean(axis=1).T, b.mean(axis=1).T, strict=True)
        found["seeds_welch_p"] = {key: _welch(*pair) for key, pair in zip(_KEYS, runs, strict=True)}
    return found


def _side(scores: np.ndarray, runs: Sequence[dict[str, str]], examples: Sequence[Example]) -> dict[str, Any]:
    by_seed = scores.mean(axis=1)
    side: dict[str, Any] = {**dict(zip(_KEYS, by_seed.mean(axis=0).tolist(), strict=True)), "seeds": len(runs)}
    side["missing"] = max(sum(example.id not in run for example in examples) for run in runs)
    if len(runs) > 1:
        side["deviation"] = dict(zip(_KEYS, by_seed.std(axis=0, ddof=1).tolist(), strict=True))
    return side


def _welch(a: np.ndarray, b: np.ndarray) -> float | None:
    return float(stats.ttest_ind(b, a, equal_var=False).pvalue) if np.ptp(a) or np.ptp(b) else None


def _bootstrap(
    examples: Sequence[Example], gains: np.ndarray, resamples: int, seed: int
) -> dict[str, list[float]] | None:
    """Resamples whole passages, as the questions on one passage are not independent. One passage gives no interval."""
    numbers: dict[str, int] = {}
    passage = np.array([numbers.setdefault(example.context, len(numbers)) for example in examples])
    if len(numbers) < 2:
        return None
    intervals = {}
    for key, gain in zip(_KEYS, gains.T, strict=True):
        result = stats.bootstrap(
            (np.bincount(passage, gain), np.bincount(passage)),
            lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
            paired=True,
            method="percentile",
            n_resamples=resamples,
            batch=200,
            rng=np.random.default_rng(seed),
        )
        intervals[key] = [float(bound) for bound in result.confidence_interval]
    return intervals


def as_text(found: dict[str, Any], examples: Sequence[Example]) -> str:
    def cell(side: dict[str, Any], key: str) -> str:
        return f"{side[key]:.2f}" + (f" ± {side['deviation'][key]:.2f}" if "deviation" in side else "")

    rows = []
    for key, label in zip(_KEYS, ("EM", "F1"), strict=True):
        interval = "{:+.2f} to {:+.2f}".format(*found["interval_95"][key]) if found["interval_95"] else "-"
        rows.append([label, cell(found["a"], key), cell(found["b"], key), f"{found['difference'][key]:+.2f}", interval])
    lines = [
        table([f"{found['total']} questions", "A", "B", "B - A", "95 % interval"], rows),
        f"\nMcNemar's exact test on EM: p = {found['mcnemar_p']:.3g}.",
    ]
    if "seeds_welch_p" in found:
        values = ("undefined" if p is None else f"{p:.3g}" for p in found["seeds_welch_p"].values())
        lines.append("Welch's test over the seeds: p = {} for EM, {} for F1.".format(*values))
    else:
        lines.append("This covers the choice of questions, not of seeds. For that, compare several runs a side.")
    lines += [f"{side.upper()} lacks {n} predictions, which score 0." for side in "ab" if (n := found[side]["missing"])]
    questions = {example.id: " ".join(example.question.split()) for example in examples}
    for fate in ("fixed", "broken"):
        more = f", of which the first {_SHOWN} (--json lists all)" if len(found[fate]) > _SHOWN else ""
        lines += [f"\n{len(found[fate])} {fate}{more}:", *(f"  {id}  {questions[id]}" for id in found[fate][:_SHOWN])]
    return "\n".join(lines)
