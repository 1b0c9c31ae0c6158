"""Which of a question's references are the parts of one answer, and which are alternatives."""

import logging
import re
from collections.abc import Sequence, Set

from mrc_ds.data.examples import NOWHERE, Example, Kind, Reference, any_has_parts
from mrc_ds.data.formats.records import Record
from mrc_ds.data.words import worst_cut
from mrc_ds.system.errors import UserError

log = logging.getLogger(__name__)


def refuse_parts(record: Record) -> None:
    """For `--several_answers false`."""
    groups = [answer.group for answer in record.answers or [] if answer.group is not None]
    if groups and record.tool in ("Label Studio", "Prodigy"):
        record.answers = [answer._replace(group=None) for answer in record.answers or []]
    elif groups:
        record.answers = None
        record.label_fault = f"one answer consists of {groups.count(groups[0])} spans, but --several_answers is false"


def stated_places(example: Example, record: Record) -> set[Reference]:
    """The references whose offsets the record gives, as opposed to those that were searched for."""
    pairs = zip(record.answers or [], example.references or (), strict=False)
    return {reference for raw, reference in pairs if raw.start not in (None, NOWHERE)}


def grouped(example: Example, record: Record) -> Example:
    """As the record groups its answers, which the example's references follow one for one."""
    if not example.references:
        return example
    answers: dict[int, list[Reference]] = {}
    for place, (raw, reference) in enumerate(zip(record.answers or [], example.references, strict=True)):
        answers.setdefault(~place if raw.group is None else raw.group, []).append(reference)
    if len(answers) == len(example.references):
        return example
    stated = stated_places(example, record)
    return example.with_answers(filter(None, (_arranged(parts, example.context, stated) for parts in answers.values())))


def as_one_answer(example: Example, record: Record, stated: Set[Reference]) -> Example:
    """For `--several_answers`. An annotation tool, or a record that has parts already, has said what it means."""
    if not example.references or example.has_parts or record.tool:
        return example
    return example.with_answers([_arranged(example.references, example.context, stated)])


def _arranged(parts: Sequence[Reference], context: str, stated: Set[Reference]) -> list[Reference]:
    """The distinct parts in passage order.

    A search for "pain" may have found it inside the part "chest pain". It then moves to a place of its own, if any.
    A part whose place is `stated` stays there.
    """
    covered, placed = bytearray(len(context)), []
    distinct = dict.fromkeys(part for part in parts if part.text)
    for part in sorted(distinct, key=lambda part: (part not in stated, -len(part.text))):
        if part.start != NOWHERE:
            if part not in stated and any(covered[part.start : part.end]):
                part = _moved(part, context, covered)
            covered[part.start : part.end] = [True] * len(part.text)
        placed.append(part)
    return sorted(dict.fromkeys(placed), key=lambda part: part.start)


def _moved(part: Reference, context: str, covered: bytearray) -> Reference:
    for match in re.finditer(re.escape(part.text), context):
        if not any(covered[match.start() : match.end()]) and not worst_cut(context, *match.span()):
            return part._replace(start=match.start())
    return part


def lists_answers(examples: Sequence[Example]) -> bool:
    """Whether some question has different answers, in a set that nowhere marks such as the parts of one."""
    several = any(len({reference.text for reference in example.references or ()}) > 1 for example in examples)
    return several and not any_has_parts(examples)


def lists_mean_parts(examples: Sequence[Example], known: bool | None, source: object) -> bool:
    """For answers of several spans from `source`, which has `known` as its meaning of a list, where the user gave none.

    If so, the data has to be read again with `several_answers`.
    """
    if not lists_answers(examples):
        return False
    if known is None:
        raise UserError(
            f"The data lists several answers for a question, and {source} has answers of several spans. If the listed "
            "ones are the parts of one answer, pass --several_answers. If they are alternatives, pass "
            "--several_answers false."
        )
    log.info("Listed answers are read as %s, as they were for %s.", "parts" if known else "alternatives", source)
    return known


def missing_part(example: Example) -> Reference | None:
    """A part that is not in the passage, if no answer is whole. To train on the rest would teach that it is no part."""
    if not example.has_parts or example.kind is not Kind.SPAN or example.parts:
        return None
    return next(reference for reference in example.references or () if reference.start == NOWHERE)
