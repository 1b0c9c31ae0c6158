"""What a reader makes of one question and several passages. Each command and the server only format it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mrc_ds.outputs.answer import Answer
from mrc_ds.scoring.ranking import rank_across


class Reading(NamedTuple):
    """Of one passage, with no answer yet held to a least confidence."""

    number: int
    text: str
    answers: list[Answer]
    parts: list[Answer]


class Response(NamedTuple):
    answers: list[Answer]  # distinct spans, the most confident first
    parts: list[Answer]  # the whole answer, from the passage that has the best span
    lead: float  # that span's confidence, or -1 if every passage has been given no answer
    question_cut_to: str | None

    @classmethod
    def of(cls, readings: Sequence[Reading], top_k: int, least: float, tagger: bool) -> "Response":
        """The span layer is torn between an answer's parts, and so not confident of any. Its best span therefore
        chooses the passage however unsure it is, and only the parts themselves are held to the `least` confidence."""
        ranking = rank_across([(own.number, own.text, own.answers) for own in readings], top_k)
        parts = ranking[:1]
        if tagger and ranking:
            best = next(own for own in readings if own.number == ranking[0].passage)
            parts = [replace(part, passage=best.number) for part in best.parts]
        cut = readings[0].answers[0].question_cut_to if readings else None
        return cls(_sure(ranking, least), _sure(parts, least), ranking[0].confidence if ranking else -1.0, cut)


def _sure(answers: Iterable[Answer], least: float) -> list[Answer]:
    return [answer for answer in answers if answer.confidence >= least]
