"""From a set's logits to its predictions and metrics, and to the files that hold them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mrc_ds.data.examples import Example, any_has_parts
from mrc_ds.data.formats.json_text import json_values
from mrc_ds.data.formats.records import Fields, as_list
from mrc_ds.data.reading.parts import lists_answers, lists_mean_parts
from mrc_ds.data.reading.repairs import identifier
from mrc_ds.outputs.answer import Answer, Decoded
from mrc_ds.outputs.parts import tagged_parts, whole_answer
from mrc_ds.runs.folder import ResultFolder
from mrc_ds.runs.logits import Logits
from mrc_ds.runs.spec import Calibration
from mrc_ds.scoring.confidence import confident_answers
from mrc_ds.scoring.metrics import MULTISPAN, Prediction, Scorer
from mrc_ds.settings.groups import AnswerSettings, MetricSettings
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import read_journal, read_stored_json, value_digest, write_json, write_json_lines
from mrc_ds.system.text import read_text

log = logging.getLogger(__name__)

# Version 2 adds answers of several spans, and 3 fitted gates. Results are written in the first version that holds them.
RESULTS_FORMAT = 3


class Results(NamedTuple):
    examples: Sequence[Example]
    logits: Logits
    decoded: Decoded
    predictions: dict[str, Prediction]  # lists, for a model that gives answers of several spans
    metrics: dict[str, Any]  # empty where the data has no answers

    def save(self, path: Path) -> None:
        """`path` is the scratch folder of `Guard.replacing`, which replaces all of a folder's results at once."""
        folder = ResultFolder(path)
        self.logits.save(folder.logits)
        write_json_lines(folder.questions, (example.to_row() for example in self.examples))
        found = zip(self.examples, self.decoded.answers, self.decoded.parts, strict=True)
        rows = (
            nbest_row(e.id, answers, parts if "tags" in self.logits.arrays else None) for e, answers, parts in found
        )
        write_json_lines(folder.nbest, rows)
        write_json(folder.predictions, self.predictions)
        if self.metrics:
            write_json(folder.metrics, self.metrics)


def nbest_row(id: str, candidates: Sequence[Answer], parts: Sequence[Answer] | None) -> dict[str, Any]:
    """`parts` is None for a model that gives single spans."""
    row = {"id": id, "candidates": [answer.to_dict() for answer in candidates]}
    return row if parts is None else row | {"parts": [part.to_dict() for part in parts]}


def prediction_of(parts: Sequence[Answer], tagger: bool) -> Prediction:
    texts = [part.text for part in parts]
    return texts if tagger else "".join(texts)


def results_version(examples: Sequence[Example], scorer: Scorer, tagger: bool) -> int:
    return 2 if tagger or scorer.metric == MULTISPAN or any_has_parts(examples) else 1


def save_skipped(records: Sequence[dict[str, Any]], scratch: Path, place: Path) -> None:
    """`place` is where the files in `scratch` end up."""
    if records:
        write_json_lines(ResultFolder(scratch).skipped, records)
        log.warning("The %d bad records are listed in %s.", len(records), ResultFolder(place).skipped)


def judge(
    examples: Sequence[Example],
    logits: Logits,
    answers: AnswerSettings,
    scorer: Scorer,
    tuned_on: str | None = None,
    calibration: Calibration | None = None,
    cut: Mapping[str, str] | None = None,
) -> Results:
    """`tuned_on` is the `set_digest` of the questions on which `answers` was chosen, if it was."""
    decoded = confident_answers(logits, examples, answers, calibration, cut=cut)
    tagger = "tags" in logits.arrays
    predictions = {e.id: prediction_of(parts, tagger) for e, parts in zip(examples, decoded.parts, strict=True)}
    if all(example.references is None for example in examples):
        return Results(examples, logits, decoded, predictions, {})
    metrics = scorer.metrics(examples, predictions)
    if logits.abstains or has_unanswerable(examples):
        metrics["best_threshold"] = _best_threshold_for(examples, logits, decoded, scorer) | {"tuned_on_this_set": True}
    if logits.carried and answers.xlrc_carry:
        metrics["carried"] = logits.carried.counts(answers.xlrc_carry_floor)
    if cut:
        metrics["questions_cut"] = sum(example.question in cut for example in examples)
    if tuned_on == set_digest(examples):
        metrics["tuned_on_this_set"] = True
    metrics["calibrated"] = calibration is not None
    if calibration:
        metrics["calibration"] = asdict(calibration)
    version = RESULTS_FORMAT if answers.gates else results_version(examples, scorer, tagger)
    metrics |= {**described(answers, logits.abstains), "format_version": version}
    return Results(examples, logits, decoded, predictions, metrics)


def _best_threshold_for(
    examples: Sequence[Example], logits: Logits, decoded: Decoded, scorer: Scorer
) -> dict[str, Any]:
    places, tagged = scored_places(examples), tagged_parts(logits, [example.context for example in examples])
    answering, abstaining = [], []
    for place in places:
        answers = decoded.answers[place]
        parts = whole_answer(next((answer for answer in answers if answer.text), answers[0]), tagged[place])
        answering.append(scorer.tally(examples[place], [part.text for part in parts]))
        abstaining.append(scorer.tally(examples[place], ""))
    leads = decoded.decisions.abstaining().leads()[places]
    return best_threshold(leads, np.array(answering), np.array(abstaining), scorer)


def scored_places(examples: Sequence[Example]) -> list[int]:
    return [place for place, example in enumerate(examples) if example.is_scored]


def has_unanswerable(examples: Sequence[Example]) -> bool:
    return any(example.references == () for example in examples)


def described(answers: AnswerSettings, abstains: bool) -> dict[str, Any]:
    """The settings as they acted: a model that does not abstain has no threshold."""
    unused = () if abstains else ("null_score_diff_threshold",)
    return {"abstains": abstains, "answers": {name: v for name, v in answers.stored().items() if name not in unused}}


def best_threshold(leads: np.ndarray, answering: np.ndarray, abstaining: np.ndarray, scorer: Scorer) -> dict[str, Any]:
    """The no-answer threshold with the best F1, from each question's lead and its tally either way."""
    movable = np.isfinite(leads)
    order = np.flatnonzero(movable)[np.argsort(leads[movable])]
    fixed = np.where((leads < 0)[:, None], answering, abstaining)[~movable].sum(axis=0)
    # With a threshold just above the k lowest leads, those k questions are answered and the rest are not.
    gains = np.vstack([np.zeros_like(fixed), np.cumsum((answering - abstaining)[order], axis=0)])
    totals = scorer.totals(fixed + abstaining[order].sum(axis=0) + gains, len(leads))
    edges = np.concatenate([leads[order[:1]] - 2, leads[order], leads[order[-1:]] + 2]) if len(order) else [-1, 1]
    best = int(np.argmax(np.where(np.diff(edges) > 0, totals[:, 1], -1)))
    threshold = float(edges[best] + edges[best + 1]) / 2
    return {"null_score_diff_threshold": threshold, "exact_match": float(totals[best, 0]), "f1": float(totals[best, 1])}


def set_digest(examples: Sequence[Example]) -> str:
    return value_digest(sorted((example.question, example.context) for example in examples))


class StoredResults(NamedTuple):
    """A result folder, opened to be decoded again."""

    examples: list[Example]
    logits: Logits
    answers: AnswerSettings
    scorer: Scorer
    metrics: dict[str, Any]
    calibration: Calibration | None = None

    @classmethod
    def open(cls, path: Path) -> "StoredResults":
        folder = ResultFolder(path)
        if not folder.metrics.exists():
            raise UserError(f"{path} holds no scored predictions. Name a finished run that had validation data.")
        logits, metrics = Logits.load(folder.logits), read_stored_json(folder.metrics)
        check_format(metrics.get("format_version"), RESULTS_FORMAT, folder.metrics)
        examples = [Example.from_row(row) for row in read_journal(folder.questions)]
        if [example.id for example in examples] != logits.ids:
            raise UserError(f"{folder.questions} does not match {folder.logits}. Run `mrc-ds predict` again.")
        scorer = Scorer(metrics["metric"], metrics.get("language"))
        calibration = Calibration.from_stored(metrics["calibration"]) if "calibration" in metrics else None
        return cls(examples, logits, AnswerSettings(**metrics["answers"]), scorer, metrics, calibration)

    def judged(self, answers: AnswerSettings | None = None) -> Results:
        return judge(self.examples, self.logits, answers or self.answers, self.scorer, None, self.calibration)


def read_predictions(path: Path, examples: Sequence[Example]) -> dict[str, Prediction]:
    """`{id: answer}`, or records with an id and a `prediction_text`. An answer may be a list of its parts.

    A run's folder stands for its predictions.
    """
    path = ResultFolder(path).predictions if path.is_dir() else path
    predictions: dict[str, Prediction] = {}
    for _, value in json_values(read_text(path), path):
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                raise UserError(f'{path} must hold predictions as {{"id": "answer", …}}.')
            fields = Fields(item) if len(item) < 10 else Fields({})
            name = next((name for name in ("predictiontext", "prediction", "answer") if name in fields), None)
            for id, answer in [(fields["id"], fields[name])] if name and "id" in fields else item.items():
                if any(isinstance(part, dict | list) for part in as_list(answer)):
                    raise UserError(f"{path}: the prediction for {id} is not text, nor a list of texts.")
                texts = [str(part) for part in as_list(answer) if part is not None]
                predictions[identifier(id)] = texts if isinstance(answer, list) else "".join(texts)
    if predictions and not any(example.id in predictions for example in examples):
        raise UserError(
            f"{path} answers none of these questions: its first id is {next(iter(predictions))!r}, "
            f"and theirs is {examples[0].id!r}."
        )
    return predictions


def is_in_result_folder(predictions: Path) -> bool:
    """Whether the files beside it, or in it, may say how it was made."""
    return predictions.is_dir() or predictions.resolve() == ResultFolder(predictions.resolve().parent).predictions


def were_scored_as_parts(paths: Sequence[Path], examples: Sequence[Example]) -> bool:
    """Whether the data's lists of answers are parts, where the user has not said, for these files of predictions.

    Only answers of several spans raise the question. The folder that holds them has the data as their run read it.
    """
    for path in paths if lists_answers(examples) else ():
        if any(not isinstance(answer, str) for answer in read_predictions(path, examples).values()):
            stored = ResultFolder(path if path.is_dir() else path.resolve().parent).questions
            read = list(map(Example.from_row, read_journal(stored))) if is_in_result_folder(path) else []
            known = True if any_has_parts(read) else False if lists_answers(read) else None
            if lists_mean_parts(examples, known, path):
                return True
    return False


def evaluate(examples: Sequence[Example], predictions: Path, settings: MetricSettings) -> dict[str, Any]:
    return Scorer.for_data(examples, settings).metrics(examples, read_predictions(predictions, examples))
