"""The report's look inside the models, each on the same questions."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mrc_ds.analysis.figures import heat_map
from mrc_ds.analysis.provenance import wrote
from mrc_ds.analysis.report_runs import Outcome, Pair, Question, Run
from mrc_ds.answering.reader import Reader
from mrc_ds.scoring.error_types import ERROR_TYPES
from mrc_ds.system.errors import UserError

if TYPE_CHECKING:
    from mrc_ds.analysis.insights import Insight

log = logging.getLogger(__name__)

_BY_DEFAULT = 2


def model_folder(run: Run, named: Path | None) -> Path | None:
    """`--model` is for folders of predictions, which have no model of their own."""
    return run.folder.model if run.folder.model.is_dir() else named


def choose_questions(runs: Sequence[Run], pairs: Sequence[Pair], ids: Sequence[str] | None) -> list[Question]:
    """`runs` are those with a model. By default, each set gives a fixed and a broken question, or else errors."""
    if ids is not None:
        known = dict.fromkeys(question for run in runs for question in run.outcomes)
        chosen = {id: [question for question in known if question.id == id] for id in ids}
        if unknown := [id for id, found in chosen.items() if not found]:
            raise UserError(
                f"--questions: no run with a model has the question {unknown[0]} in its main validation set."
            )
        return [question for found in chosen.values() for question in found]
    changed = [question for pair in pairs for question in (*pair.fixed[:1], *pair.broken[:1])]
    errors = [question for run in runs for question, found in run.outcomes.items() if found.type in ERROR_TYPES]
    questions: list[Question] = []
    for run in runs:
        if not any(question in run.outcomes for question in questions):
            own = dict.fromkeys(question for question in (*changed, *errors, *run.outcomes) if question in run.outcomes)
            questions += list(own)[:_BY_DEFAULT]
    return questions


def look_inside(
    runs: Sequence[Run], pairs: Sequence[Pair], ids: Sequence[str] | None, model: Path | None, trust_remote_code: bool
) -> dict[Question, list[dict[str, Any]]]:
    """For each chosen question, what each run's model shows of it."""
    if model and not model.is_dir():
        raise UserError(f"--model: {model} is not a folder. Name the model/ folder of a run.")
    models = [(run, folder) for run in runs if (folder := model_folder(run, model))]
    looks: dict[Question, list[dict[str, Any]]] = {
        question: [] for question in choose_questions([run for run, _ in models], pairs, ids)
    }
    for run, folder in models:
        if outcomes := {question: run.outcomes[question] for question in looks if question in run.outcomes}:
            from mrc_ds.analysis.insights import Inspector  # it imports torch, which a page without models can spare

            inspector = Inspector(folder, trust_remote_code)
            if folder != run.folder.model and not _wrote(run, inspector.reader):
                log.warning("%s did not write the logits of %s, so the page does not look inside it.", folder, run.name)
                continue
            for question, outcome in outcomes.items():
                insight = inspector.look(outcome.example, next(iter(outcome.spans), None))
                charts = [heat_map(attention) for attention in insight.attention]
                looks[question].append({"run": run, "segments": segment_rows(insight, outcome), "charts": charts})
    return looks


def _wrote(run: Run, reader: Reader) -> bool:
    return run.saved is not None and wrote(run.saved, reader.digest, lambda: reader)


def segment_rows(insight: "Insight", outcome: Outcome) -> list[dict[str, Any]]:
    """Each segment with its probabilities, whether it scores highest, and which of the answers it holds a part of."""
    if insight.segment_probabilities is None:
        return []
    answers = {"gold": outcome.gold_spans, "answered": outcome.spans}
    first, last = insight.segment_probabilities.argmax(axis=0).tolist()
    predicted = {first: "predicted"} if first == last else {first: "predicted start", last: "predicted end"}
    rows = []
    for number, (text, span, (starts, ends)) in enumerate(
        zip(insight.segments, insight.segment_spans, insight.segment_probabilities.tolist(), strict=True)
    ):
        holds = {
            name: span is not None and any(start < span[1] and span[0] < end for start, end in spans)
            for name, spans in answers.items()
        }
        rows.append({"text": text, "starts": starts, "ends": ends, "predicted": predicted.get(number), **holds})
    return rows
