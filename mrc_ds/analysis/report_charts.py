"""The report's charts of training and of scores. Each holds all the runs, in their own colours."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from mrc_ds.analysis.figures import NEUTRAL, Chart, Series, bars, lines
from mrc_ds.analysis.report_runs import Run
from mrc_ds.analysis.tuner import search
from mrc_ds.data.examples import Example, Reference
from mrc_ds.data.windows.segments import segment_cuts, segments_spanned
from mrc_ds.scoring.error_types import ERROR_TYPES
from mrc_ds.scoring.metrics import Score
from mrc_ds.scoring.results import StoredResults
from mrc_ds.settings.groups import SEGMENT_MARKS
from mrc_ds.system.files import read_journal
from mrc_ds.system.values import UNNAMED

_LENGTHS = (2, 5, 10, 20, 40)
_SCORES = {"f1": "F1", "exact_match": "EM"}
_PENALISED = ("linear", "ilf")

_Place = Callable[[Example, Sequence[Reference]], int]  # from a question and its gold parts, to its group
_Log = tuple[Run, list[dict[str, Any]]]


def training_charts(runs: Sequence[Run]) -> list[Chart]:
    logs = [(run, rows) for run in runs if (rows := read_journal(run.folder.log))]

    def logged(key: str, among: Sequence[_Log] = logs) -> list[Series]:
        return [
            Series(run.name, run.colour, [row["step"] for row in rows], [row.get(key) for row in rows])
            for run, rows in among
            if key in rows[0]
        ]

    # A chart holds one term, or totals that are the same sum. Otherwise a lower line would not mean a better run.
    terms = sorted({term for _, rows in logs for term in _terms(rows)}, key=lambda term: (term != "loss_span", term))
    charts = [(f"Loss: {term.removeprefix('loss_')}", logged(term)) for term in terms]
    for alike in _by_sum(logs):
        names = [term.removeprefix("loss_") for term in _terms(alike[0][1])]
        if len(names) > 1:  # else the total would only repeat its one term
            charts.append((f"Total loss: the weighted sum of {', '.join(names)}", logged("loss", alike)))
    charts += [
        ("Validation F1", [line for run in runs for line in _validation(run)]),
        ("Learning rate", logged("learning_rate")),
        ("Gradient norm", logged("grad_norm")),
    ]
    return [lines(title, "step", "", series) for title, series in charts if series]


def _terms(rows: Sequence[dict[str, Any]]) -> list[str]:
    return [key for key in rows[0] if key.startswith("loss_") and key != "loss_scale"]


def _by_sum(logs: Sequence[_Log]) -> list[list[_Log]]:
    groups: list[list[_Log]] = []
    for log in logs:
        if group := next((group for group in groups if _is_same_sum(group[0][1], log[1])), None):
            group.append(log)
        else:
            groups.append([log])
    return groups


def _is_same_sum(first: Sequence[dict[str, Any]], second: Sequence[dict[str, Any]]) -> bool:
    """A log does not hold the terms' weights, so this asks whether one set of weights gives the totals of both."""
    terms = _terms(first)
    if set(terms) != set(_terms(second)):
        return False
    values = np.array([[row.get(key) for key in ("loss", *terms)] for row in (*first, *second)], dtype=float)
    values = values[np.isfinite(values).all(axis=1)]
    if len(values) <= len(terms):  # Some weights would fit whatever the totals were.
        return False
    totals, parts = values[:, 0], values[:, 1:]
    return np.allclose(parts @ np.linalg.lstsq(parts, totals, rcond=None)[0], totals, rtol=1e-3, atol=1e-6)


def _validation(run: Run) -> Iterator[Series]:
    """The scores at the end of the run are its last validation, unless that step had one of its own."""
    rows, status = read_journal(run.folder.evaluations), run.folder.read_status()
    if status and status.state == "finished" and all(row["step"] < status.step for row in rows):
        named = run.settings.get("validation_file") or [UNNAMED]
        rows.append({"step": status.step, "sets": {n: own for n, own in run.metrics_by_set.items() if n in named}})
    names = list(dict.fromkeys(name for row in rows for name in row["sets"]))
    for dash, name in enumerate(names):
        steps, scores = zip(
            *((row["step"], row["sets"][name]["f1"]) for row in rows if name in row["sets"]), strict=True
        )
        yield Series(run.name + (f": {name}" if len(names) > 1 else ""), run.colour, steps, scores, dash)


def score_charts(runs: Sequence[Run]) -> list[Chart]:
    runs = [run for run in runs if run.outcomes]
    if not runs:
        return []
    marks = runs[0].settings.get("segment_marks", SEGMENT_MARKS)  # the same for all, so that the groups are the same

    def segments(example: Example, gold: Sequence[Reference]) -> int:
        cuts = segment_cuts(example.context, marks)
        return min(max(segments_spanned(cuts, part.start, part.end) for part in gold), 3) - 1

    def length(_: Example, gold: Sequence[Reference]) -> int:
        return int(np.searchsorted(_LENGTHS, sum(len(part.text) for part in gold)))

    lengths = [f"{low + 1}-{high}" for low, high in pairwise((0, *_LENGTHS))] + [f"over {_LENGTHS[-1]}"]
    charts = [
        *_breakdown(runs, "answer length", "characters", lengths, length),
        _error_types(runs),
        *_breakdown(runs, "segments in the answer", "segments", ["one", "two", "more"], segments),
    ]
    if any(outcome.example.has_parts for run in runs for outcome in run.outcomes.values()):
        counts = ["one", "two", "three", "more"]
        charts += _breakdown(runs, "parts of the answer", "parts", counts, lambda _, gold: min(len(gold), 4) - 1)
    return charts


def _breakdown(runs: Sequence[Run], by: str, unit: str, labels: Sequence[str], place: _Place) -> Iterator[Chart]:
    found = []
    for run in runs:
        groups: dict[int, list[Example]] = {}
        for example, *_ in run.outcomes.values():
            if example.parts:
                groups.setdefault(place(example, example.parts), []).append(example)
        assert run.saved is not None
        texts = run.predictions().texts
        found.append({at: run.saved.scorer.summary(group, texts) for at, group in sorted(groups.items())})
    # A group's size stands on the axis if it is the same in every run. Each bar gives its own under the pointer.
    sizes = [{parts[at]["total"] for parts in found if at in parts} for at in range(len(labels))]
    ticks = [f"{label}<br>n={min(n)}" if len(n) == 1 else label for label, n in zip(labels, sizes, strict=True)]
    for key, name in _SCORES.items():
        series = [
            Series(
                run.name,
                run.colour,
                [ticks[at] for at in parts],
                [part[key] for part in parts.values()],
                notes=[f"{part['total']} questions" for part in parts.values()],
            )
            for run, parts in zip(runs, found, strict=True)
        ]
        yield bars(f"{name} by {by}", unit, "%", ticks, series)


def _error_types(runs: Sequence[Run]) -> Chart:
    ticks, series = [name.replace(" ", "<br>", 1) for name in ERROR_TYPES], []
    for run in runs:
        counts = Counter(outcome.type for outcome in run.outcomes.values())
        series.append(Series(run.name, run.colour, ticks, [counts[name] for name in ERROR_TYPES]))
    return bars("Error types", "the prediction …", "questions", ticks, series)


def penalty_charts(runs: Sequence[Run]) -> list[Chart]:
    """The ILF curves: what each scoring takes off a span, and what that does to the scores."""
    # Combined runs have voted already, each with its own penalty, so none is left to vary.
    scored = [(run, run.saved) for run in runs if run.saved and "combined" not in run.saved.metrics]
    if not scored:
        return []
    curves: dict[str, list[Series]] = {key: [] for key in _SCORES}
    for run, saved in scored:
        for dash, (scoring, points) in enumerate(_scores_by_mu(saved).items()):
            for key, series in curves.items():
                scores = [getattr(score, key) for score in points.values()]
                series.append(Series(f"{run.name}: {scoring}", run.colour, list(points), scores, dash))
    longest = max(saved.answers.max_answer_length for _, saved in scored)
    return [
        *(lines(f"{name} by μ", "μ; 0 is raw", "%", curves[key]) for key, name in _SCORES.items()),
        *(_penalties(mu, longest) for mu in dict.fromkeys(saved.answers.ilf_mu for _, saved in scored)),
    ]


def _scores_by_mu(saved: StoredResults) -> dict[str, dict[float, Score]]:
    """The search settles some other settings before it tries μ, so only trials that share its final ones count."""
    trials, points = list(search(saved, lengths=(), expected_mus=())), {}
    settled, _ = trials[-1]
    for tried, score in trials:
        varied = {name: getattr(tried, name) for name in ("scoring", "ilf_mu", "null_score_diff_threshold")}
        if tried == replace(settled, **varied):
            points[tried.scoring, 0.0 if tried.scoring == "raw" else tried.ilf_mu] = score
    return {
        wanted: dict(sorted((mu, score) for (scoring, mu), score in points.items() if scoring in (wanted, "raw")))
        for wanted in _PENALISED
    }


def _penalties(mu: float, longest: int) -> Chart:
    distance = np.arange(min(longest, 64))
    penalties = {"linear": mu * distance}
    penalties |= {f"ilf, mean d = {mean}": mu * distance * abs(distance / mean - 1) for mean in (5, 10, 20)}
    series = [
        Series(name, NEUTRAL, distance.tolist(), penalty.tolist(), dash)
        for dash, (name, penalty) in enumerate(penalties.items())
    ]
    return lines(f"The length penalty at μ = {mu:g}", "d: the span's tokens less one", "penalty", series)
