"""`mrc-ds report`: one HTML page, with everything that it needs inside it."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from mrc_ds.analysis import figures
from mrc_ds.analysis.tuning import search
from mrc_ds.data.examples import Example, Kind, Reference
from mrc_ds.data.segments import segment_cuts, segments_spanned
from mrc_ds.runs.chains import ChainFolder
from mrc_ds.runs.folder import RunFolder
from mrc_ds.scoring.decoding import Answer
from mrc_ds.scoring.error_types import CORRECT, ERROR_TYPES, error_type, nearest_reference
from mrc_ds.scoring.metrics import Score, summary
from mrc_ds.scoring.results import StoredResults
from mrc_ds.settings.groups import SEGMENT_MARKS
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import read_journal, write_text

_MOST_ERRORS = 5000
_AROUND = 300  # characters shown on each side of a marked span
_LENGTHS = (2, 5, 10, 20, 40)


def write_report(
    folders: Sequence[Path], output: Path, questions: Sequence[str] | None, model: Path | None, trust_remote_code: bool
) -> None:
    if not folders:
        raise UserError("Name the folder of at least one run or chain.")
    named = {}
    for folder in folders:
        for run in ChainFolder(folder).runs():
            name = folder.resolve().name + ("" if run.path == folder else f"/{run.path.name}")
            named[str(run.path) if name in named else name] = run
    sections = [_section(name, run, questions, model or run.model, trust_remote_code) for name, run in named.items()]
    seen = {look["example"].id for section in sections for look in section.get("looks", ())}
    if unknown := [id for id in questions or () if id not in seen]:
        raise UserError(f"--questions: no run with a model has the question {unknown[0]} in its main validation set.")
    environment = jinja2.Environment(loader=jinja2.PackageLoader("mrc_ds.analysis", ""), autoescape=True)
    page = environment.get_template("report.html").render(
        sections=sections, curves=_curves(named), plotly=get_plotlyjs()
    )
    write_text(output, page)


def _curves(runs: dict[str, RunFolder]) -> list[Any]:
    logs = {name: rows for name, run in runs.items() if (rows := read_journal(run.log))}

    def series(*keys: str) -> figures.Series:
        return {
            f"{name} {key.removeprefix('loss_') * (len(keys) > 1)}": (
                [r["step"] for r in rows],
                [r.get(key) for r in rows],
            )
            for name, rows in logs.items()
            for key in keys
            if key in rows[0]
        }

    terms = sorted({key for rows in logs.values() for key in rows[0] if key.startswith("loss_")} - {"loss_scale"})
    charts = {
        "Loss": series("loss", *terms),
        "Learning rate": series("learning_rate"),
        "Gradient norm": series("grad_norm"),
    }
    charts["Validation F1"] = {
        f"{name} {chosen}": ([row["step"] for row in rows], [row["sets"][chosen]["f1"] for row in rows])
        for name, run in runs.items()
        if (rows := read_journal(run.evaluations))
        for chosen in rows[0]["sets"]
    }
    return [figures.lines(title, "step", "", lines) for title, lines in charts.items() if lines]


def _section(
    name: str, run: RunFolder, questions: Sequence[str] | None, model: Path, trust_remote_code: bool
) -> dict[str, Any]:
    settings = run.read_settings() if run.settings.exists() else {}
    section: dict[str, Any] = {"name": name, "head": settings.get("head", "-")}
    section["sets"] = {key: found for key, folder in run.result_folders().items() if (found := folder.read_metrics())}
    if not run.metrics.exists():
        return section
    saved = StoredResults.open(run.path)
    results = saved.judged()
    answers = [ranked[0] for ranked in results.decoded.answers]
    scores = saved.scorer.scores(saved.examples, results.predictions)
    rows = [_row(*parts) for parts in zip(saved.examples, answers, scores, strict=True)]
    errors = [row for row in rows if row["type"] != CORRECT]
    counts, marks = Counter(row["type"] for row in errors), settings.get("segment_marks", SEGMENT_MARKS)
    lengths = [f"{low + 1}-{high}" for low, high in pairwise((0, *_LENGTHS))] + [f"over {_LENGTHS[-1]}"]
    section["charts"] = [
        _breakdown(
            "answer length, in characters", lengths, rows, lambda _, ref: np.searchsorted(_LENGTHS, len(ref.text))
        ),
        _breakdown(
            "segments in the answer",
            ["one", "two", "more"],
            rows,
            lambda example, ref: min(segments_spanned(segment_cuts(example.context, marks), ref.start, ref.end), 3) - 1,
        ),
        figures.bars(
            "Error types", "the prediction …", "questions", ERROR_TYPES, {"errors": [counts[t] for t in ERROR_TYPES]}
        ),
        *_length_penalty(saved),
    ]
    section |= {"errors": errors[:_MOST_ERRORS], "error_count": len(errors)}
    chosen = (errors or rows)[:2] if questions is None else [row for row in rows if row["example"].id in questions]
    if chosen and model.is_dir():
        section["looks"] = _looks(chosen, model, trust_remote_code)
    return section


def _row(example: Example, answer: Answer, score: Score) -> dict[str, Any]:
    return {
        "example": example,
        "answer": answer,
        "score": score,
        "type": error_type(example, answer, score),
        "gold": list(dict.fromkeys(reference.text for reference in example.references or ())),
        "pieces": marked_pieces(example.context, nearest_reference(example, answer), answer),
    }


def marked_pieces(context: str, gold: Reference | None, answer: Answer) -> list[tuple[str, str]]:
    """The passage in pieces, each with its marks. Long unmarked stretches are shortened."""
    spans = {"gold": (gold.start, gold.end) if gold else (-1, -1), "predicted": (answer.start, answer.end)}
    pieces = []
    for start, end in pairwise(sorted({0, len(context), *(max(at, 0) for span in spans.values() for at in span)})):
        marks = " ".join(name for name, (first, last) in spans.items() if first <= start and end <= last)
        text = context[start:end]
        pieces.append(
            (f"{text[:_AROUND]} […] {text[-_AROUND:]}" if not marks and len(text) > 3 * _AROUND else text, marks)
        )
    return pieces


def _breakdown(
    by: str, labels: list[str], rows: list[dict[str, Any]], place: Callable[[Example, Reference], Any]
) -> Any:
    groups: dict[int, list[Score]] = {}
    for row in rows:
        if row["example"].kind is Kind.SPAN:
            groups.setdefault(int(place(row["example"], row["example"].label)), []).append(row["score"])
    found = {f"{labels[at]} (n={len(scores)})": summary(scores) for at, scores in sorted(groups.items())}
    series = {label: [part[key] for part in found.values()] for label, key in (("EM", "exact_match"), ("F1", "f1"))}
    return figures.bars(f"Scores by {by}", by, "%", list(found), series)


def _length_penalty(saved: StoredResults) -> list[Any]:
    """The ILF curves: what each scoring takes off a span, and what that does to the scores."""
    mu, trials = saved.answers.ilf_mu, list(search(saved, ()))
    distance = np.arange(min(saved.answers.max_answer_length, 64))
    penalties = {"linear": (distance.tolist(), (mu * distance).tolist())}
    for mean in (5, 10, 20):
        penalties[f"ilf, mean d = {mean}"] = distance.tolist(), (mu * distance * abs(distance / mean - 1)).tolist()
    curves: dict[str, Any] = {}
    for scoring in ("linear", "ilf"):
        points = sorted(
            (s.ilf_mu * (s.scoring != "raw"), score) for s, score in trials if s.scoring in (scoring, "raw")
        )
        for side, label in enumerate(("EM", "F1")):
            curves[f"{label}, {scoring}"] = [at for at, _ in points], [score[side] for _, score in points]
    return [
        figures.lines(f"The length penalty at μ = {mu:g}", "d: the span's tokens less one", "penalty", penalties),
        figures.lines("Scores by μ (a peak here is tuned on this set)", "μ; 0 is raw", "%", curves),
    ]


def _looks(rows: list[dict[str, Any]], model: Path, trust_remote_code: bool) -> list[dict[str, Any]]:
    from mrc_ds.analysis.insights import Inspector

    inspector, looks = Inspector(model, trust_remote_code), []
    for row in rows:
        segments, probabilities, attention, _ = inspector.look(row["example"], row["answer"])
        charts = [] if probabilities is None else [figures.segment_bars(segments, probabilities)]
        looks.append(row | {"charts": charts + [figures.heat_map(weights) for weights in attention]})
    return looks
