"""Records from objects: articles (SQuAD, DRCD, CJRC, Haystack), passages (CMRC, MRQA) and flat rows."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mrc_ds.data.formats import label_studio
from mrc_ds.data.formats.records import Fields, Malformed, RawAnswer, Record, as_offset, as_text, parse_answers


def records_of(item: Any, place: str) -> Iterator[Record]:
    """Tells the layout by the item's own keys, so that any of them may stand in a list or on a line."""
    if isinstance(item, list):
        for number, part in enumerate(item, 1):
            yield from records_of(part, f"{place}, item {number}".removeprefix(", "))
        return
    if not isinstance(item, Mapping):
        yield Record(place, fault=f"it is {str(item)[:40]!r}, not an object")
        return
    fields = Fields(item)
    if isinstance(fields["data"], list):
        yield from records_of(fields["data"], place)
    elif "paragraphs" in fields:
        for number, passage in enumerate(_as_list(fields["paragraphs"]), 1):
            yield from _passage(passage, f"{place}, passage {number}".removeprefix(", "), fields, place)
    elif "qas" in fields:
        yield from _passage(item, place, fields, place)
    elif label_studio.is_task(fields):
        yield _guarded(Record(place, fields["id"]), label_studio.fill, fields)
    elif set(fields.values) != {"header"}:  # the first line of an MRQA file
        record = Record(place, fields["id"], context=fields["context"], article=_name(fields["title"]))
        record.domain = _name(fields["domain"])
        yield _guarded(record, _fill_question, fields)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _name(value: Any) -> str:
    return "" if value is None else str(value).strip()


def _passage(passage: Any, place: str, article: Fields, article_place: str) -> Iterator[Record]:
    if not isinstance(passage, Mapping) or "qas" not in Fields(passage):
        yield Record(place, fault="the passage has no list of questions under `qas`")
        return
    fields = Fields(passage)
    title = _name(article["title"]) or (article_place if len(_as_list(article["paragraphs"])) > 1 else "")
    for number, question in enumerate(_as_list(fields["qas"]), 1):
        record = Record(f"{place}, question {number}".removeprefix(", "), context=fields["context"], article=title)
        record.domain = _name(article["domain"])
        if isinstance(question, Mapping):
            asked = Fields(question)
            record.id = asked["id"]
            yield _guarded(record, _fill_question, asked)
        else:
            record.fault = "the question is not an object"
            yield record


def _guarded(record: Record, fill: Callable[[Record, Fields], None], fields: Fields) -> Record:
    try:
        fill(record, fields)
    except Malformed as error:
        record.fault = str(error)
    return record


def _fill_question(record: Record, fields: Fields) -> None:
    record.question = fields["question"]
    record.marked_unanswerable = _name(fields["isimpossible"]).lower() in ("true", "1", "yes")
    if "detectedanswers" in fields:
        record.answers = _mrqa_answers(fields, as_text(record.context, "passage"))
    elif "answer" in fields and (fields["answer"] is not None or fields.name_of("answer") != "answers"):
        record.answers = parse_answers(fields["answer"], fields["start"])
    elif record.marked_unanswerable:
        record.answers = []


def _mrqa_answers(fields: Fields, context: str) -> list[RawAnswer]:
    """The detected spans, whose ends are inclusive, then the accepted answers, which need not be in the passage."""
    answers = []
    for detected in _as_list(fields["detectedanswers"]):
        try:
            start, end = (as_offset(offset) for offset in Fields(detected)["charspans"][0])
        except (AttributeError, TypeError, LookupError, ValueError):
            start = end = None
        if start is None or end is None:
            raise Malformed("a detected answer has no `char_spans`")
        piece, text = context[start : end + 1], as_text(Fields(detected)["text"], "answer")
        # MRQA matched without case, punctuation or articles. A span that is not the text even so is not trusted.
        inside, wanted = _letters(piece), _letters(text)
        matches = inside and (wanted in inside or (inside in wanted and text not in context))
        answers.append(RawAnswer(piece if matches else text, start))
    found = {answer.text for answer in answers}
    accepted = parse_answers(fields.values.get("answers") or [])
    return answers + [RawAnswer(answer.text, -1) for answer in accepted if answer.text not in found]


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))
