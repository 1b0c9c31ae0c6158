"""`mrc-ds predict --several_passages`: a file of questions with the passages that a retriever found for each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.answering.prediction import Answered
from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import NOWHERE, Example, Reference
from mrc_ds.data.formats.columns import Columns
from mrc_ds.data.formats.detect import file_records
from mrc_ds.data.formats.records import Fields, Malformed, Record, as_list, as_text, plain_name
from mrc_ds.data.reading.parts import grouped, refuse_parts
from mrc_ds.data.reading.repairs import check_length, identifier, whole_characters
from mrc_ds.runs.folder import ResultFolder
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.overlap import seen_among
from mrc_ds.scoring.results import nbest_row, prediction_of, results_version
from mrc_ds.settings.groups import MetricSettings
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import write_json, write_json_lines
from mrc_ds.system.progress import progress

_LIST_NAMES = ("passages", "ctxs", "documents")
_QUESTIONS_AT_ONCE = 64
_ANSWERS_KEPT = 5


class Retrieved(NamedTuple):
    example: Example  # its context is the first passage, by which the metric is chosen
    passages: list[str]


def read_retrieved(
    paths: Sequence[str],
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    *,
    blank_is_no_answer: bool | None = None,
    several_answers: bool | None = None,
) -> list[Retrieved]:
    """A record has one passage or a list. Records with one id, or without ids with one question, are pooled."""
    pooled: dict[str, Retrieved] = {}
    numbers: dict[str, str] = {}  # the ids that are given to questions without one
    for path in map(Path, paths):
        for record in _records(path, encoding, dict(columns or {})):
            where = f"{path}, {record.place or 'the record'}"
            if several_answers is False:
                refuse_parts(record)
            question, passages = _texts(record, where)
            id = identifier(record.id) or numbers.setdefault(question, str(len(pooled) + 1))
            example, earlier = pooled.get(id, (Example(id, question, next(iter(passages), "")), []))
            if example.question != question:
                raise UserError(f"{where}: another question has the id {id}. Give each question an id of its own.")
            texts = [whole_characters(answer.text).strip() for answer in record.answers or ()]
            if record.answers is not None and (any(texts) or blank_is_no_answer or record.says_no_answer):
                own = grouped(Example(id, "", "", tuple(Reference(text, NOWHERE) for text in texts)), record)
                answers = dict.fromkeys(parts for parts in (*example.answers, *own.answers) if parts[0].text)
                if several_answers and answers and not own.has_parts:
                    answers = {tuple(dict.fromkeys(part for parts in answers for part in parts)): None}
                example = example.with_answers(answers)
            pooled[id] = Retrieved(example, earlier + passages)
    if not pooled:
        raise UserError(f"{', '.join(paths)} holds no questions.")
    return list(pooled.values())


def _records(path: Path, encoding: str | None, columns: dict[str, str]) -> list[Record]:
    records = list(file_records(path, encoding, Columns(columns)))
    listed = next((key for record in records[:1] for key in record.keys if plain_name(key) in _LIST_NAMES), None)
    if listed and "context" not in columns:
        return list(file_records(path, encoding, Columns(columns | {"context": listed})))
    return records


def _texts(record: Record, where: str) -> tuple[str, list[str]]:
    """A passage is a text, or an object that has one."""
    try:
        items = [Fields(item)["context"] if isinstance(item, Mapping) else item for item in as_list(record.context)]
        if fault := record.fault or record.label_fault:
            raise Malformed(fault)
        if record.question is None or record.context is None or None in items:
            raise Malformed("it needs a `question`, and `passages` as a list of texts")
        texts = [as_text(record.question, "question"), *(as_text(item, "passage") for item in items)]
    except Malformed as error:
        raise UserError(f"{where}: {error}. Fix the record.") from None
    for text in texts:
        check_length(text, where)
    question, *passages = map(whole_characters, texts)
    return question.strip(), passages


def answer_retrieved(
    reader: Reader, questions: list[Retrieved], metric: MetricSettings, **translating: Any
) -> Answered:
    examples = [question.example for question in questions]
    labelled = any(example.references for example in examples)  # a test set may have an empty list for every question
    reader = reader.for_data(examples) if labelled else reader
    tagger, rows, predictions = reader.spec.tagger, [], {}
    with progress("answering", len(questions), "questions") as advance:
        for first in range(0, len(questions), _QUESTIONS_AT_ONCE):
            batch = questions[first : first + _QUESTIONS_AT_ONCE]
            asked = [question.example.question for question in batch], [question.passages for question in batch]
            for question, found in zip(batch, reader.respond(*asked, _ANSWERS_KEPT, **translating), strict=True):
                predictions[question.example.id] = prediction_of(found.parts, tagger)
                rows.append(nbest_row(question.example.id, found.answers, found.parts if tagger else None))
            advance(len(batch))
    calibrated, metrics = reader.spec.calibration is not None, {}
    if labelled:
        scorer = Scorer.for_data(examples, metric)
        metrics = scorer.metrics(examples, predictions)
        if cut := reader.cut_questions(examples):
            metrics["questions_cut"] = sum(example.question in cut for example in examples)
        asked_of = (replace(own.example, context=text) for own in questions for text in own.passages)
        if seen := {example.id for example in seen_among(list(asked_of), reader.trained_on)}:
            metrics["seen_in_training"] = len(seen)
        metrics |= {"calibrated": calibrated, "format_version": results_version(examples, scorer, tagger)}

    def save(path: Path) -> None:
        folder = ResultFolder(path)
        write_json_lines(folder.nbest, rows)
        write_json(folder.predictions, predictions)
        if metrics:
            write_json(folder.metrics, metrics)

    return Answered(save, metrics, len(examples), calibrated)
