"""What an empty answer or a bare `no` means, which only the whole file can tell."""

from mrc_ds.data.examples import NOWHERE, YES_AND_NO
from mrc_ds.data.formats.records import RawAnswer, Record
from mrc_ds.data.offsets import is_blank


def has_answer(record: Record) -> bool:
    return any(not is_blank(answer.text) for answer in record.answers or [])


def settle_labels(records: list[Record], labelled: bool, blank_is_none: bool) -> None:
    """An empty answer means "no answer" only if the record or the user says so, and nothing speaks against that."""
    answered = [record.unread for record in records if has_answer(record)]
    everywhere = frozenset.intersection(*answered) if answered else frozenset()  # part of the task, not of its label
    for record in records:
        if not labelled:
            record.answers = None
        elif record.answers is not None and not has_answer(record):
            doubt = record.doubt
            if not doubt and record.unread - everywhere and not any(answer.not_given for answer in record.answers):
                field = min(record.unread - everywhere)
                doubt = f"`{field}` is not understood; if it holds the answer, pass --columns answer={field}"
            if doubt:
                record.answers, record.label_fault = None, doubt
            elif not record.says_no_answer:
                record.answers, record.blank = [] if blank_is_none else None, True


def mark_yes_and_no(records: list[Record]) -> None:
    """In a file of nothing but yes and no, a `no` without an offset is no span, whatever its passage holds."""
    words = {answer.text.strip().upper() for record in records for answer in record.answers or []}
    if words - {""} == set(YES_AND_NO):
        for record in filter(has_answer, records):
            record.answers = [
                RawAnswer(answer.text.strip().upper(), NOWHERE) if answer.start in (None, NOWHERE) else answer
                for answer in record.answers or []
            ]
