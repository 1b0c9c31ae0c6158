"""Label Studio's exports: JSON, the older one that says `completions`, and the flat JSON_MIN, CSV and TSV."""

from collections.abc import Mapping
from typing import Any

from mrc_ds.data.formats.answers import any_text, obey_flags
from mrc_ds.data.formats.cells import unpack_cell
from mrc_ds.data.formats.records import (
    ALIASES,
    Fields,
    Malformed,
    RawAnswer,
    Record,
    as_list,
    as_offset,
    as_text,
    parse_answers,
    plain_name,
    span_answer,
)

_NO_ANSWER = ("noanswer", "unanswerable", "notanswerable", "impossible", "isimpossible", "notgiven", "无答案", "無答案")
_BOOKKEEPING = ("annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement")


def is_flat_task(fields: Fields) -> bool:
    return "annotationid" in fields.values or bool(_flat_spans(fields))


def fill(record: Record, task: Fields) -> None:
    annotations = [Fields(item) for item in _objects(task["annotations"] or task["completions"])]
    annotations = [item for item in annotations if str(item["wascancelled"]).lower() != "true"]
    if not annotations:
        return  # nobody has labelled it
    if not all(isinstance(item["result"], list) for item in annotations):
        raise Malformed("an annotation has no list of results under `result`")
    results = [[Fields(result)["value"] for result in _objects(item["result"])] for item in annotations]
    _fill_from(record, [list(map(Fields, _objects(values))) for values in results], "completions" in task)
    if any(results) and not record.answers:
        record.doubt = f"its annotation is no span, text, yes or no: {str(next(filter(None, results))[0])[:80]}"


def fill_flat(record: Record, task: Fields) -> None:
    """A tag's labels stand under the tag's name, which is the project's own choice."""
    values, unread = _flat_spans(task), []
    read = {*_BOOKKEEPING, *map(task.name_of, ALIASES)}
    for name, cell in task.values.items():
        if name in read and name != task.name_of("answer"):
            continue
        value = unpack_cell(cell, record.passage)
        if value in (None, [], {}) or not str(value).strip() or _spans(value):
            continue
        if isinstance(value, Mapping) and "choices" in value:
            values.append(Fields(value))
            unread.append(task.spelling(name))
        elif isinstance(value, str) and plain_name(value[:40]) in _NO_ANSWER and value not in record.passage:
            values.append(Fields({"choices": [value]}))
        elif name == task.name_of("answer"):
            values += [Fields(answer._asdict()) for answer in parse_answers(value, unpack_cell(task["start"]))]
        else:
            unread.append(task.spelling(name))
    if not values and task["annotationid"] in (None, ""):
        return  # nobody has labelled it
    _fill_from(record, [values], counts_utf16=False)
    record.unread = frozenset(unread)
    obey_flags(record, task)


def _fill_from(record: Record, annotations: list[list[Fields]], counts_utf16: bool) -> None:
    """The marked spans of one annotation are the parts of one answer. What is typed or chosen stands alone."""
    answers = [
        answer._replace(group=number) if "end" in value else answer
        for number, values in enumerate(annotations)
        for value in values
        for answer in _answers(value, record.passage, counts_utf16)
    ]
    if any_text(answers):
        if len(annotations) == 1 and any(answer.not_given for answer in answers):
            raise Malformed("it has an answer, and also the choice that says it has none")
        answers = [answer for answer in answers if not answer.not_given]
    record.answers, record.marked_unanswerable, record.tool = answers, not any_text(answers), "Label Studio"


def _objects(items: Any) -> list[Mapping[str, Any]]:
    return [item for item in items if isinstance(item, Mapping)] if isinstance(items, list) else []


def _spans(value: Any) -> list[Fields]:
    return [Fields(item) for item in _objects(value) if all(key in item for key in ("start", "end", "labels"))]


def _flat_spans(fields: Fields) -> list[Fields]:
    return [span for value in fields.values.values() for span in _spans(unpack_cell(value))]


def _answers(value: Fields, context: str, counts_utf16: bool) -> list[RawAnswer]:
    if "end" in value:
        return [span_answer(value, context, counts_utf16)]
    texts = [as_text(text, "answer") for text in as_list(value["text"])]
    typed = [RawAnswer(text, as_offset(value["start"]), group=value["group"]) for text in texts]
    choices = [plain_name(str(choice)) for choice in as_list(value["choices"])]
    typed += [RawAnswer(choice.upper(), -1) for choice in choices if choice in ("yes", "no")]
    return typed + [RawAnswer("", not_given=True) for choice in choices if choice in _NO_ANSWER]
