"""What a reader makes of one question and several passages. Each command and the server only format it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mrc_ds.data.passages import Passage
from mrc_ds.outputs.answer import Answer
from mrc_ds.runs.spec import ModelSpec, SearchFit
from mrc_ds.scoring.ranking import rank_across
from mrc_ds.scoring.search_rank import joined, shortfalls


class Reading(NamedTuple):
    """Of one passage, with no answer yet held to a least confidence."""

    number: int
    passage: Passage
    answers: list[Answer]
    parts: list[Answer]


class Response(NamedTuple):
    answers: list[Answer]  # distinct spans, the most confident first
    parts: list[Answer]  # the whole answer, from the passage that has the best span
    lead: float  # that span's confidence, or -1 if every passage has been given no answer
    question_cut_to: str | None
    readings: Sequence[Reading] = ()  # in the order of the passages, with the reader's own confidence

    @classmethod
    def of(cls, readings: Sequence[Reading], top_k: int, spec: ModelSpec) -> "Response":
        """The span layer is torn between an answer's parts, and so not confident of any. Its best span therefore
        chooses the passage however unsure it is, and only the parts themselves are held to a least confidence."""
        scores, by_number = [own.passage.score for own in readings], {own.number: own for own in readings}
        offers = [(own.number, own.passage.text, own.answers) for own in readings]
        if None not in scores:
            fit, calibrated = spec.search or SearchFit(), spec.search is not None
            offers = [
                (
                    number,
                    text,
                    [replace(a, confidence=joined(a.confidence, behind, fit), calibrated=calibrated) for a in own],
                )
                for (number, text, own), behind in zip(offers, shortfalls(scores), strict=True)
            ]
        ranking = rank_across(offers, top_k)
        parts = ranking[:1]
        if spec.tagger and ranking:
            parts = [replace(part, passage=ranking[0].passage) for part in by_number[ranking[0].passage].parts]

        def given(answers: Iterable[Answer]) -> list[Answer]:
            sure = (answer for answer in answers if answer.confidence >= spec.answers.min_confidence)
            return [_placed(answer, by_number[answer.passage].passage) for answer in sure]

        cut = readings[0].answers[0].question_cut_to if readings else None
        lead = ranking[0].confidence if ranking else -1.0
        return cls(given(ranking), given(parts), lead, cut, [by_number[number] for number in sorted(by_number)])


def _placed(answer: Answer, passage: Passage) -> Answer:
    """With what is known of its passage. Its offsets count from the start of what that was cut from."""
    known: dict[str, Any] = {"passage_id": passage.id, "file": passage.file, "search_score": passage.score}
    if answer.start >= 0:
        known |= {name: getattr(answer, name) + passage.offset for name in ("start", "end", "sentence_start")}
    return replace(answer, **known, line=passage.line_of(max(answer.start, 0)), metadata=passage.metadata)
