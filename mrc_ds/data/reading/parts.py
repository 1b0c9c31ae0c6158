"""Which of a question's references are the parts of one answer, and which are alternatives."""

from collections.abc import Sequence

from mrc_ds.data.examples import NOWHERE, Example, Kind, Reference
from mrc_ds.data.formats.records import Record


def refuse_parts(record: Record) -> None:
    """For `--several_answers false`. The spans of one annotation become alternatives, as some projects mean them."""
    groups = [answer.group for answer in record.answers or [] if answer.group is not None]
    if groups and record.is_annotation:
        record.answers = [answer._replace(group=None) for answer in record.answers or []]
    elif groups:
        record.answers = None
        record.label_fault = f"one answer consists of {groups.count(groups[0])} spans, but --several_answers is false"


def grouped(example: Example, record: Record) -> Example:
    """As the record groups its answers, which the example's references follow one for one."""
    if not example.references:
        return example
    answers: dict[int, list[Reference]] = {}
    for place, (raw, reference) in enumerate(zip(record.answers or [], example.references, strict=True)):
        answers.setdefault(~place if raw.group is None else raw.group, []).append(reference)
    if len(answers) == len(example.references):
        return example
    return example.with_answers(filter(None, map(_in_passage_order, answers.values())))


def as_one_answer(example: Example, record: Record) -> Example:
    """For `--several_answers`. An annotation tool, or a record that has parts already, has said what it means."""
    if not example.references or example.has_parts or record.is_annotation:
        return example
    return example.with_answers([_in_passage_order(example.references)])


def _in_passage_order(parts: Sequence[Reference]) -> list[Reference]:
    return sorted(dict.fromkeys(part for part in parts if part.text), key=lambda part: part.start)


def missing_part(example: Example) -> Reference | None:
    """A part that is not in the passage, if no answer is whole. To train on the rest would teach that it is no part."""
    if not example.has_parts or example.kind is not Kind.SPAN or example.parts:
        return None
    return next(reference for reference in example.references or () if reference.start == NOWHERE)
