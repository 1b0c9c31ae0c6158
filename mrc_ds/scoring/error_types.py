"""How a prediction went wrong, in the terms of the ESPReader paper."""

from mrc_ds.data.examples import NOWHERE, Example, Reference
from mrc_ds.scoring.decoder import Answer
from mrc_ds.scoring.metrics import Score

CORRECT = "correct"
ERROR_TYPES = ("inside the answer", "contains the answer", "overlaps the answer", "misses the answer")


def nearest_reference(example: Example, answer: Answer) -> Reference | None:
    """The located reference that shares most with the prediction, else the first."""
    located = [reference for reference in example.references or () if reference.start != NOWHERE]
    return max(located, key=lambda ref: max(min(ref.end, answer.end) - max(ref.start, answer.start), 0), default=None)


def error_type(example: Example, answer: Answer, score: Score) -> str:
    if score.exact_match > 0:
        return CORRECT
    inside, contains, overlaps, misses = ERROR_TYPES
    gold = nearest_reference(example, answer)
    if gold is None or answer.end <= gold.start or gold.end <= answer.start:
        return misses
    if gold.start <= answer.start and answer.end <= gold.end:
        return inside
    return contains if answer.start <= gold.start and gold.end <= answer.end else overlaps
