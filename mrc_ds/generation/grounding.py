"""From a reply to an example. Whatever a reply says, it can become only a question or a span of its passage."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import NOWHERE, Example, Reference
from mrc_ds.data.offsets import locate
from mrc_ds.data.reading.repairs import whole_characters
from mrc_ds.documents.passages import size_of
from mrc_ds.generation.prompts import NO_ANSWER, Task, is_unspaced
from mrc_ds.language_models.contract import Reply

_LONGEST = 300  # by `size_of`, of a question and of an answer
_LINE = r"^[\W\d]*(?:{})[*\s]*[:：][* \t]*(.*?)[*\s]*$"
_QUESTION, _ANSWER = (
    re.compile(_LINE.format(names), re.IGNORECASE | re.MULTILINE) for names in ("question|q|问题|問題", "answer|a|答案")
)
_IS_ASKED = re.compile(
    r"([?？؟;]|か。?|[\u0e00-\u0e7f])[\"”」]?$"
)  # Greek asks with a semicolon, and Thai with no mark
_OF_THE_PASSAGE = re.compile(
    r"\b(the|this|that|given|above|following) (passage|text|sentence|paragraph|context|excerpt|article)\b(?! (of|\d))"
    r"|\bmentioned\b|[本上该該][文段句]|文[中章]|[这這](段|句话|句話|篇)|段落",
    re.IGNORECASE,
)
_SAYS_NONE = re.compile(rf"\W*({NO_ANSWER}|unanswerable)\W*", re.IGNORECASE)

Placed = tuple[Example, tuple[int, int]]  # with the place of its answer, or of the sentence that holds it


class Unusable(Exception):
    """Its text is the cause, by which it is counted."""


def says_none(reply: Reply) -> bool:
    found = _ANSWER.search(reply.text)
    return not reply.fault and bool(_SAYS_NONE.fullmatch(found[1] if found else reply.text))


def example_of(task: Task, reply: Reply, answers: bool) -> Example:
    if reply.fault:
        raise Unusable(reply.fault)
    text, example = whole_characters(reply.text), task.example
    answer = found[1] if (found := _ANSWER.search(text)) else None
    if example.question:
        return replace(example, references=() if says_none(reply) else (_span_of(answer or text, task),))
    question = found[1] if (found := _QUESTION.search(text)) else text.partition("\n")[0].strip()
    if not _IS_ASKED.search(question) or not 8 <= size_of(question) <= _LONGEST:
        raise Unusable("no question")
    if _OF_THE_PASSAGE.search(question):
        raise Unusable("speaks of the passage")
    if is_unspaced(question) != is_unspaced(example.context) and is_unspaced(question) != is_unspaced(
        example.context[slice(*task.focus)]
    ):
        raise Unusable("in another script")
    if question in "\n".join(task.prompt.turns[:-1]):
        raise Unusable("repeat")  # of the one that it was shown
    return replace(example, question=question, references=(_span_of(answer or "", task),) if answers else None)


def _span_of(answer: str, task: Task) -> Reference:
    """In the sentence that was asked about, or else anywhere in the passage."""
    context = task.example.context
    for start, end in (task.focus, (0, len(context))):
        for spelling in (answer.strip(' \n"“”「」.。'), answer):
            found = locate(context[start:end], spelling, None)[0] if 0 < size_of(spelling) <= _LONGEST else None
            if found and found.start != NOWHERE:
                return Reference(found.text, start + found.start)
    raise Unusable("answer not in the passage")


def usable(tasks: Sequence[Task], replies: Sequence[Reply], answers: bool, dropped: Counter[str]) -> Iterator[Placed]:
    seen = set()
    for task, reply in zip(tasks, replies, strict=True):
        try:
            example = example_of(task, reply, answers)
        except Unusable as cause:
            dropped[str(cause)] += 1
            continue
        key = re.sub(r"\W+", "", example.question.casefold()), example.context
        if key in seen:
            dropped["repeat"] += 1
        else:
            seen.add(key)
            yield example, (label.start, label.end) if (label := example.label) else task.focus


def agreements(reader: Reader, found: Sequence[Placed]) -> list[bool]:
    """Whether the reader's answer overlaps the place. One that cannot abstain has no say on a lack of one."""
    answers = reader.answer([example.question for example, _ in found], [example.context for example, _ in found])
    return [
        not (answer.text and reader.spec.may_give_no_answer)
        if example.references == ()
        else answer.start != NOWHERE and answer.start < end and start < answer.end
        for (example, (start, end)), answer in zip(found, answers, strict=True)
    ]
