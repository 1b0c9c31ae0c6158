"""Carried answers: what the reader makes of each translation, moved onto the target's tokens by word alignment."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mrc_ds.data.windows.tokens import Tokens
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.rows import Row
from mrc_ds.ops.alignment import Alignment
from mrc_ds.runs.logits import EVIDENCE, Carried, evidence_of


class Passage(NamedTuple):
    """A whole passage, put together again from its windows."""

    tokens: Tokens
    states: Tensor  # [tokens, h]

    @classmethod
    def of(cls, windows: Sequence[Window], states: Sequence[Tensor]) -> "Passage":
        """Where windows overlap, each counts by how far the token lies from its edges."""
        length = windows[-1].passage_rows.stop
        tokens = Tokens(*np.zeros((3, length), np.int32))
        sums, totals = (states[0].new_zeros(length, width, dtype=torch.float32) for width in (states[0].shape[1], 1))
        for window, own in zip(windows, states, strict=True):
            rows, places = window.passage_rows, torch.arange(1.0, len(window.char_starts) + 1, device=own.device)
            weights = torch.minimum(places, places.flip(0))[:, None]
            sums[rows] += weights * own[window.passage]
            totals[rows] += weights
            tokens.starts[rows], tokens.ends[rows] = window.char_starts, window.char_ends
        return cls(tokens, sums / totals)

    def span_between(self, start: int, end: int) -> slice | None:
        """The tokens that hold those characters. None for no answer, a yes or a no, which start at -1."""
        found = self.tokens.overlapping(start, end) if start >= 0 else None
        return found and slice(found[0], found[1] + 1)


class Testimony(NamedTuple):
    """What one translation says of one question."""

    evidence: np.ndarray  # [the target's tokens, 9]
    likeness: float

    @classmethod
    def of(cls, target: Passage, source: Passage, rows: Sequence[Row], abstains: bool) -> "Testimony":
        """`rows` are the model's outputs for the windows of `source`."""
        if not len(target.states) or not len(source.states):
            return cls(np.zeros((len(target.states), EVIDENCE), np.float16), 0.0)
        logits = np.full((len(source.states), 2), -np.inf, np.float32)
        for row in rows:  # a token of several windows keeps its highest, as in decoding
            logits[row.passage_rows] = np.maximum(logits[row.passage_rows], row.spans)
        null = min(row.null for row in rows) if abstains else -np.inf
        alignment = Alignment(target.states, source.states)
        chances = answer_chances(torch.from_numpy(logits), float(null)).to(target.states.device)
        return cls(evidence_of(alignment.carried(chances).cpu().numpy()), alignment.likeness())

    def is_finite(self) -> bool:
        return all(np.isfinite(part).all() for part in self)


def answer_chances(logits: Tensor, null: float) -> Tensor:
    """From start and end logits [m, 2] to each token's chances [m, 3] to be the answer's first, its last, and in it.

    No answer takes its share away from them all. Its logit is the sum for both sides, so each gets half.
    """
    starts, ends = functional.pad(logits, (0, 0, 0, 1), value=null / 2).softmax(0)[:-1].unbind(1)
    return torch.stack([starts, ends, starts.cumsum(0) * ends.flip(0).cumsum(0).flip(0)], dim=1)


def gathered(by_question: Sequence[Mapping[str, Testimony]], rows: Sequence[Row]) -> Carried:
    """Each question's testimonies by language, laid out like the `rows` of the target windows."""
    languages = tuple(sorted({language for own in by_question for language in own}))
    likeness = [
        [own[language].likeness if language in own else np.nan for language in languages] for own in by_question
    ]
    evidence = [np.zeros((len(row.spans), len(languages), EVIDENCE), np.float16) for row in rows]
    for row, own in zip(rows, evidence, strict=True):
        for language, testimony in by_question[row.question].items():
            own[:, languages.index(language)] = testimony.evidence[row.passage_rows]
    return Carried(languages, np.concatenate(evidence), np.array(likeness, np.float32))
