"""Label Studio's exports: JSON, the older one that says `completions`, and the flat JSON_MIN."""

from collections.abc import Mapping
from typing import Any

from mrc_ds.data.formats.records import Fields, Malformed, RawAnswer, Record, as_offset, as_text


def is_task(fields: Fields) -> bool:
    return isinstance(fields["data"], Mapping) or "annotationid" in fields or bool(_flat_spans(fields))


def fill(record: Record, task: Fields) -> None:
    flat = not isinstance(task["data"], Mapping)
    data = task if flat else Fields(task["data"])
    record.question, record.context = data["question"], data["context"]
    if flat:
        values = _flat_spans(task)
    else:
        annotations = [Fields(item) for item in _objects(task["annotations"] or task["completions"])]
        annotations = [item for item in annotations if str(item["wascancelled"]).lower() != "true"]
        if not annotations:
            return  # nobody has labelled it
        results = [Fields(result) for item in annotations for result in _objects(item["result"])]
        values = [Fields(value) for result in results for value in _objects([result["value"]])]
    context = as_text(record.context, "passage")
    record.answers = [answer for value in values for answer in _answers(value, context, "completions" in task)]
    record.marked_unanswerable = not record.answers


def _objects(items: Any) -> list[Mapping[str, Any]]:
    return [item for item in items if isinstance(item, Mapping)] if isinstance(items, list) else []


def _flat_spans(fields: Fields) -> list[Fields]:
    spans = [Fields(item) for value in fields.values.values() for item in _objects(value)]
    return [span for span in spans if all(key in span.values for key in ("start", "end", "labels"))]


def _answers(value: Fields, context: str, counts_utf16: bool) -> list[RawAnswer]:
    if "start" not in value:  # a typed answer, or a choice of yes or no
        typed = [as_text(text, "answer") for text in value["text"]] if isinstance(value["text"], list) else []
        choices = [str(choice).upper() for choice in value["choices"]] if isinstance(value["choices"], list) else []
        return [RawAnswer(text) for text in typed] + [RawAnswer(c, -1) for c in choices if c in ("YES", "NO")]
    start, end = as_offset(value["start"]), as_offset(value["end"])
    if value["text"]:
        text = as_text(value["text"], "answer")
        return [RawAnswer(text if text in context else text.replace("\\n", "\n"), start)]  # it escapes line breaks
    if start is None or end is None:
        raise Malformed("a span has neither text nor both offsets")
    if counts_utf16:
        units = context.encode("utf-16-le", "surrogatepass")
        start, end = (len(units[: 2 * offset].decode("utf-16-le", "ignore")) for offset in (start, end))
    if not 0 <= start < end <= len(context):
        raise Malformed(f"the span {start} to {end} lies outside its passage of {len(context)} characters")
    return [RawAnswer(context[start:end], start)]
