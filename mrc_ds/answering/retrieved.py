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
from mrc_ds.data.reading.repairs import check_length, identifier, whole_characters
from mrc_ds.runs.folder import ResultFolder
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import RESULTS_FORMAT
from mrc_ds.settings.groups import MetricSettings
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import write_json, write_json_lines
from mrc_ds.system.logs import progress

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
    can_abstain: bool = False,
) -> list[Retrieved]:
    """A record has one passage or a list. Records with one id, or without ids with one question, are pooled."""
    pooled: dict[str, Retrieved] = {}
    numbers: dict[str, str] = {}  # the ids that are given to questions without one
    for path in map(Path, paths):
        for record in _records(path, encoding, dict(columns or {})):
            where = f"{path}, {record.place or 'the record'}"
            question, passages = _texts(record, where)
            id = identifier(record.id) or numbers.setdefault(question, str(len(pooled) + 1))
            example, earlier = pooled.get(id, (Example(id, question, next(iter(passages), "")), []))
            if example.question != question:
                raise UserError(f"{where}: another question has the id {id}. Give each question an id of its own.")
            texts = [whole_characters(answer.text).strip() for answer in record.answers or ()]
            if record.answers is not None and (any(texts) or can_abstain or record.says_no_answer):
                references = (*(example.references or ()), *(Reference(text, NOWHERE) for text in texts if text))
                example = replace(example, references=tuple(dict.fromkeys(references)))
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
    examples, ranked = [question.example for question in questions], []
    labelled = any(example.references for example in examples)  # a test set may have an empty list for every question
    reader = reader.for_data(examples) if labelled else reader
    with progress("answering", len(questions), "questions") as advance:
        for first in range(0, len(questions), _QUESTIONS_AT_ONCE):
            part = questions[first : first + _QUESTIONS_AT_ONCE]
            asked = [question.example.question for question in part], [question.passages for question in part]
            ranked += reader.answer_from(*asked, _ANSWERS_KEPT, **translating)
            advance(len(part))
    found = dict(zip((example.id for example in examples), ranked, strict=True))
    predictions = {id: answers[0].text if answers else "" for id, answers in found.items()}
    calibrated, metrics = reader.spec.calibration is not None, {}
    if labelled:
        metrics = Scorer.for_data(examples, metric).metrics(examples, predictions)
        metrics |= {"calibrated": calibrated, "format_version": RESULTS_FORMAT}

    def save(path: Path) -> None:
        folder = ResultFolder(path)
        rows = ({"id": id, "candidates": [answer.to_dict() for answer in own]} for id, own in found.items())
        write_json_lines(folder.nbest, rows)
        write_json(folder.predictions, predictions)
        if metrics:
            write_json(folder.metrics, metrics)

    return Answered(save, metrics, len(examples), calibrated)
