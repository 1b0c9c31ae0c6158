"""What a teacher makes of each question. It is kept by character, so the student may have other tokens and windows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mrc_ds.data.examples import Kind
from mrc_ds.outputs.gate import gated_spans
from mrc_ds.outputs.span import find_candidates
from mrc_ds.runs.logits import Logits
from mrc_ds.scoring.decoder import decide
from mrc_ds.settings.groups import AnswerSettings

KEPT = 32  # K: of a question's starts, and of its ends


class Opinions(NamedTuple):
    """For Q questions. The dimension of 2 is the answer's start and its end."""

    places: np.ndarray  # [Q, 2, K]: the first character of a start, and the last character of an end
    logits: np.ndarray  # [Q, 2, K]: less the best one's, and -inf where the passage has too few tokens
    null_lead: np.ndarray  # [Q]: of no answer over the best start and end, less the teacher's threshold
    kinds: np.ndarray  # [Q, 4]: the kind classifier's probabilities, or zeros if there is none

    @classmethod
    def of(cls, read: Logits, settings: AnswerSettings) -> "Opinions":
        count, gated = len(read.ids), gated_spans(read, settings)
        decisions = decide(read, find_candidates(read, settings))
        places, logits = np.zeros((count, 2, KEPT), np.int32), np.full((count, 2, KEPT), -np.inf, np.float32)
        null_lead = np.full(count, -np.inf, np.float32)
        token_bounds = read.window_offsets[np.searchsorted(read.window_question, np.arange(count + 1))]
        for question in range(count):
            rows = np.arange(*token_bounds[question : question + 2])
            rows = rows[read.char_ends[rows] > read.char_starts[rows]]  # a blank cannot start or end an answer
            if not len(rows):
                continue
            if read.abstains:
                best = read.spans[rows].max(axis=0).sum()
                null_lead[question] = decisions.null[question] - best - settings.null_score_diff_threshold
            sides = [(read.char_starts[rows], gated[rows, 0]), (read.char_ends[rows] - 1, gated[rows, 1])]
            for side, (characters, scores) in enumerate(sides):
                kept = _best_of_each(characters, scores)
                places[question, side, : len(kept)] = characters[kept]
                logits[question, side, : len(kept)] = scores[kept] - scores[kept[0]]
        return cls(places, logits, null_lead, decisions.kinds.astype(np.float32))

    @classmethod
    def joined(cls, parts: Sequence["Opinions"]) -> "Opinions":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def chances(self, temperature: float, kinds: set[Kind]) -> tuple[np.ndarray, np.ndarray]:
        """[Q, 2, K] for `places`, and [Q, 2] for yes and no, among the `kinds` of answer that the student will give.

        What is left of 1 is the chance of no answer.
        """
        odds = np.exp(self.logits.astype(np.float64) / temperature)
        # Only the sum of the two logits of no answer decides anything, so each side gets half of its lead.
        null = self.null_lead.astype(np.float64)[:, None] / 2 / temperature if Kind.NONE in kinds else -np.inf
        total = odds.sum(axis=2).clip(1)  # the best one has the odds 1, unless the passage is empty
        some_span = np.exp(np.log(total) - np.logaddexp(np.log(total), null))  # [Q, 2]
        softened = self.kinds ** (1 / temperature) * bool(kinds & {Kind.YES, Kind.NO})
        yes_and_no = softened[:, [Kind.YES, Kind.NO]] / softened.sum(axis=1, keepdims=True).clip(1e-9)
        some_span = np.minimum(some_span, 1 - yes_and_no.sum(axis=1, keepdims=True)).clip(0)
        return (odds * (some_span / total)[:, :, None]).astype(np.float32), yes_and_no.astype(np.float32)


def _best_of_each(characters: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The rows of the K best characters, the best first. One that several windows hold keeps its highest score."""
    order = np.argsort(-scores, kind="stable")
    _, firsts = np.unique(characters[order], return_index=True)
    return order[np.sort(firsts)[:KEPT]]
