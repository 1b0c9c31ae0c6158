"""`mrc-ds predict` with several passages for each question: those that its file lists, or that an index finds."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.answering.prediction import Answered
from mrc_ds.answering.reader import Reader
from mrc_ds.answering.response import Response
from mrc_ds.data.examples import NOWHERE, Example, Kind, Reference
from mrc_ds.data.formats.columns import Columns
from mrc_ds.data.formats.detect import file_records
from mrc_ds.data.formats.records import Malformed, Record, as_list, as_text, plain_name
from mrc_ds.data.passages import Passage
from mrc_ds.data.reading.parts import grouped, refuse_parts
from mrc_ds.data.reading.repairs import check_length, identifier, whole_characters
from mrc_ds.runs.folder import ResultFolder
from mrc_ds.runs.spec import SearchFit
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.overlap import seen_among
from mrc_ds.scoring.ranking import rank_across
from mrc_ds.scoring.results import nbest_row, prediction_of, results_version
from mrc_ds.search.index import Index
from mrc_ds.settings.groups import MetricSettings
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import write_json, write_json_lines
from mrc_ds.system.progress import progress

log = logging.getLogger(__name__)

_LIST_NAMES = ("passages", "ctxs", "documents")
_QUESTIONS_AT_ONCE = 64
_ANSWERS_KEPT = 5


class Retrieved(NamedTuple):
    example: Example  # its context is the first passage, by which the metric is chosen
    passages: list[Passage]


def read_retrieved(
    paths: Sequence[str],
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    *,
    blank_is_no_answer: bool | None = None,
    several_answers: bool | None = None,
    needs_passages: bool = True,
) -> list[Retrieved]:
    """A record has one passage or a list. Records with one id, or without ids with one question, are pooled."""
    pooled: dict[str, Retrieved] = {}
    numbers: dict[str, str] = {}  # the ids that are given to questions without one
    for path in map(Path, paths):
        for record in _records(path, encoding, dict(columns or {}), needs_passages):
            where = f"{path}, {record.place or 'the record'}"
            if several_answers is False:
                refuse_parts(record)
            question, passages = _texts(record, where, needs_passages)
            id = identifier(record.id) or numbers.setdefault(question, str(len(pooled) + 1))
            first = Example(id, question, passages[0].text if passages else "", written_by=record.written_by)
            example, earlier = pooled.get(id, (first, []))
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


def _records(path: Path, encoding: str | None, columns: dict[str, str], needs_passages: bool) -> list[Record]:
    records = list(file_records(path, encoding, Columns(columns, needs_passages)))
    listed = next((key for record in records[:1] for key in record.keys if plain_name(key) in _LIST_NAMES), None)
    if listed and "context" not in columns:
        return list(file_records(path, encoding, Columns(columns | {"context": listed})))
    return records


def _texts(record: Record, where: str, needs_passages: bool) -> tuple[str, list[Passage]]:
    """A passage is a text, or an object that has one."""
    try:
        if fault := record.fault or record.label_fault:
            raise Malformed(fault)
        if record.question is None or (record.context is None and needs_passages):
            raise Malformed("it needs a `question`" + ", and `passages` as a list of texts" * needs_passages)
        items = [] if record.context is None else as_list(record.context)
        passages = [Passage.of(item if isinstance(item, Mapping) else as_text(item, "passage")) for item in items]
        question = as_text(record.question, "question")
    except (Malformed, UserError) as error:
        raise UserError(f"{where}: {str(error).rstrip('.')}. Fix the record.") from None
    for text in (question, *(passage.text for passage in passages)):
        check_length(text, where)
    return whole_characters(question).strip(), passages


def searched(reader: Reader, index: Index, questions: list[Retrieved], count: int | None) -> list[Retrieved]:
    """With the passages that the index finds, in the place of any of their own."""
    unsearchable = {own.example.id for own in questions if not index.can_search(own.example.question)}
    if unsearchable:
        log.warning(
            "%d questions have no word to search for, and get no answer, such as %s.",
            len(unsearchable),
            min(unsearchable),
        )
    found = []
    for example, _ in questions:
        passages = [] if example.id in unsearchable else reader.search(index, example.question, count)
        found.append(
            Retrieved(
                replace(example, context=example.context or (passages[0].text if passages else example.question)),
                passages,
            )
        )
    return found


def _holds_an_answer(question: Retrieved) -> bool:
    def plain(text: str) -> str:
        return "".join(text.casefold().split())

    texts = [plain(passage.text) for passage in question.passages]
    return any(all(plain(part.text) in text for part in parts) for parts in question.example.answers for text in texts)


def _outcomes(example: Example, found: Response, scorer: Scorer) -> dict[str, Any]:
    """What each passage's own best answer would have scored, from which `tune` fits the ranking."""
    rows = []
    for _, passage, answers, _ in found.readings:
        best = rank_across([(0, passage.text, answers[:1])], 1) or answers
        scores = scorer.score(replace(example, answer_parts=()), best[0].text)._asdict()
        rows.append({"id": passage.id, "score": passage.score, "confidence": best[0].confidence} | scores)
    return {"passages": rows, "blank": scorer.score(example, "")}


def answer_retrieved(
    reader: Reader, questions: list[Retrieved], metric: MetricSettings, **translating: Any
) -> Answered:
    examples = [question.example for question in questions]
    labelled = any(example.references for example in examples)  # a test set may have an empty list for every question
    reader = reader.for_data(examples) if labelled else reader
    tagger, rows, predictions = reader.spec.tagger, [], {}
    scorer = Scorer.for_data(examples, metric) if labelled else None
    with progress("answering", len(questions), "questions") as advance:
        for first in range(0, len(questions), _QUESTIONS_AT_ONCE):
            batch = questions[first : first + _QUESTIONS_AT_ONCE]
            asked = [question.example.question for question in batch], [question.passages for question in batch]
            for question, found in zip(batch, reader.respond(*asked, _ANSWERS_KEPT, **translating), strict=True):
                predictions[question.example.id] = prediction_of(found.parts, tagger)
                rows.append(nbest_row(question.example.id, found.answers, found.parts if tagger else None))
                if scorer is not None and question.example.is_scored:
                    rows[-1] |= _outcomes(question.example, found, scorer)
            advance(len(batch))
    has_scores = any(passage.score is not None for question in questions for passage in question.passages)
    calibrated, metrics = (reader.spec.search if has_scores else reader.spec.calibration) is not None, {}
    if scorer is not None:
        metrics = scorer.metrics(examples, predictions)
        if spans := [
            own for own in questions if own.example.references and own.example.kind not in (Kind.YES, Kind.NO)
        ]:
            metrics["recall"] = 100 * sum(map(_holds_an_answer, spans)) / len(spans)
        most = max(len(question.passages) for question in questions)
        metrics |= {"search": asdict(replace(reader.spec.search or SearchFit(), passages=most)), "model": reader.digest}
        if cut := reader.cut_questions(examples):
            metrics["questions_cut"] = sum(example.question in cut for example in examples)
        asked_of = (replace(own.example, context=p.text) for own in questions for p in own.passages)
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
