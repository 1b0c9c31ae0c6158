"""An answer, and what the outputs hand one another on the way to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mrc_ds.data.examples import NOWHERE, Kind


@dataclass(frozen=True)
class Answer:
    """`text` is `context[start:end]`. No answer is empty; a yes or no is `YES` or `NO`. Those start and end at -1."""

    text: str
    start: int
    end: int
    score: float
    probability: float  # a softmax over the candidates kept; for a yes or no, the classifier's
    confidence: float = 0.0  # the chance that it is right, comparable across passages; 0 for no answer
    passage: int = 0  # which of several passages it comes from
    calibrated: bool = False  # whether `confidence` was fitted for this model; if not, it only ranks answers
    sentence: str = ""  # the whole sentence or sentences that hold it
    sentence_start: int = NOWHERE  # in the passage
    question_cut_to: str | None = None  # the start of the question, if the model had no room for all of it
    outputs: dict[str, Any] = field(default_factory=dict, hash=False)  # what a user's outputs say of it, by their names
    # Of a passage that a search has found, where it has them.
    passage_id: str | None = None
    file: str | None = None
    line: int | str | None = None
    search_score: float | None = None
    metadata: dict[str, Any] = field(default_factory=dict, hash=False)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and value != {}}


class Decisions(NamedTuple):
    """What decides each question, apart from the choice among its spans."""

    null: np.ndarray  # the lowest null score over its windows
    null_lead: np.ndarray  # that, less the best raw span score; -inf if the model never abstains
    best: np.ndarray  # its best raw span score; -inf if it has no span
    kinds: np.ndarray  # [questions, 4]: the classifier's mean probabilities; zeros if there is none

    def abstaining(self) -> "Decisions":
        return self._replace(null_lead=self.null - self.best)

    def always_answering(self) -> "Decisions":
        return self._replace(null_lead=np.full(len(self.null), -np.inf))

    def leads(self) -> np.ndarray:
        """What the no-answer threshold is held against. A yes or a no is never given up."""
        return np.where(np.isin(self.kinds.argmax(axis=1), (Kind.YES, Kind.NO)), -np.inf, self.null_lead)

    def yes_or_no(self, question: int) -> str | None:
        kind = Kind(self.kinds[question].argmax())
        return kind.name if kind in (Kind.YES, Kind.NO) else None


class Decoded(NamedTuple):
    answers: list[list[Answer]]  # per question, its answer and then the runners-up
    decisions: Decisions
    # Per question, all of its answer: nothing, a yes, a no, one span or several. `scoring/confidence.py` fills this in.
    parts: Sequence[list[Answer]] = ()
