"""Prodigy's tasks. The labels are in `spans`, and `answer` is what the annotator thought of the task."""

from collections.abc import Mapping

from mrc_ds.data.formats.cells import unpack_cell
from mrc_ds.data.formats.records import Fields, Malformed, Record, as_list, as_parts, plain_name, span_answer

_DECISIONS = ("accept", "reject", "ignore")


def is_task(fields: Fields) -> bool:
    marked = any(name in fields.values for name in ("spans", "inputhash", "taskhash"))
    return marked and _decision(fields) in _DECISIONS


def _decision(task: Fields) -> str:
    return plain_name(str(task.values.get("answer"))[:40])


def fill(record: Record, task: Fields) -> None:
    if (decision := _decision(task)) != "accept":
        raise Malformed(f"its annotator chose to {decision} it")
    spans = as_list(unpack_cell(task["spans"]) or None)
    if not all(isinstance(span, Mapping) for span in spans):
        raise Malformed("`spans` is not a list of objects")
    record.answers = as_parts([span_answer(Fields(span), record.passage) for span in spans])
    record.marked_unanswerable, record.tool = not spans, "Prodigy"
    if other := next((name for name in ("userinput", "accept") if task[name]), None):
        record.doubt = f"it has no spans, but `{task.spelling(other)}` is filled in"
