"""doccano's export. Spans are `label: [[start, end, name]]`, or `entities` with `start_offset` and `end_offset`."""

from collections.abc import Mapping
from typing import Any

from mrc_ds.data.formats.answers import obey_flags
from mrc_ds.data.formats.cells import unpack_cell
from mrc_ds.data.formats.records import Fields, RawAnswer, Record, as_offset, as_parts, span_answer

_NAMES = ("label", "labels", "entities", "annotations")  # of the list of spans, by version and kind of project


def is_task(fields: Fields) -> bool:
    """A row with an answer of its own is not, as its entities are then something else."""
    lists = _lists(fields)
    return bool(lists) and "answer" not in fields and all(_span(item) for items in lists for item in items)


def fill(record: Record, task: Fields) -> None:
    """A document that nobody has opened is exported with no spans too, so that is only a blank answer."""
    spans = [Fields(_span(item)) for items in _lists(task) for item in items]
    places = {(as_offset(span["start"]), as_offset(span["end"])): span for span in spans}
    record.answers = as_parts([span_answer(span, record.passage) for span in places.values()]) or [RawAnswer("")]
    record.tool = "doccano"
    obey_flags(record, task)


def _lists(fields: Fields) -> list[list[Any]]:
    return [value for name in _NAMES if isinstance(value := unpack_cell(fields.values.get(name)), list)]


def _span(item: Any) -> dict[str, Any]:
    """Empty for anything that is no span."""
    if (
        isinstance(item, list)
        and len(item) == 3
        and all(str(offset).removesuffix(".0").isdecimal() for offset in item[:2])
    ):
        return {"start": item[0], "end": item[1]}
    if isinstance(item, Mapping) and "startoffset" in (span := Fields(item)):
        return {"start": span["startoffset"], "end": span["endoffset"]}
    return {}
