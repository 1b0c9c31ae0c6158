"""How a prediction went wrong, in the terms of the ESPReader paper."""

from collections.abc import Iterable, Sequence

from mrc_ds.data.examples import NOWHERE, Example, Reference
from mrc_ds.outputs.answer import Answer
from mrc_ds.scoring.metrics import Score

CORRECT = "correct"
ERROR_TYPES = ("inside the answer", "contains the answer", "overlaps the answer", "misses the answer")


def error_type(example: Example, answer: Answer | Sequence[Answer], score: Score) -> str:
    """An answer of several spans is judged by the characters that its parts cover together."""
    if score.exact_match > 0:
        return CORRECT
    inside, contains, overlaps, misses = ERROR_TYPES
    given = _characters([answer] if isinstance(answer, Answer) else answer)
    located = filter(None, map(_characters, example.answers))
    gold: set[int] = max(located, key=lambda characters: len(characters & given), default=set())
    if gold.isdisjoint(given):
        return misses
    return inside if given <= gold else contains if gold <= given else overlaps


def _characters(spans: Iterable[Answer | Reference]) -> set[int]:
    return {at for span in spans if span.start != NOWHERE for at in range(span.start, span.end)}
