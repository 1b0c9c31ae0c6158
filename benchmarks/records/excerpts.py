"""Training on excerpts of each window, as a technique that does not ship. It lets a CPU afford more questions.

    mrc-ds train --techniques benchmarks.records.excerpts:Excerpts --excerpt_tokens 64 …

Most of a passage has nothing to do with the question, and teaches little. An excerpt keeps the segments of the answer,
and those that share the most words with the question, which a reader might take for the answer. Every token keeps the
position that it has in the whole window, so all the position embeddings are trained, as they are not by short windows.

It serves a packed encoder with absolute positions, and questions with one span or none.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise

import numpy as np
import torch

from mrc_ds.data.batches import Batch
from mrc_ds.data.examples import Kind
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.model import Model
from mrc_ds.settings.groups import Settings
from mrc_ds.settings.schema import Group, setting
from mrc_ds.training.techniques.contract import Technique, Tensors

SPREAD = (0.15, 0.45, 1.0, 0.6, 0.25)  # of a segment's likeness over its neighbours: an answer tends to follow its clue
CHANCE = 0.25  # the most that chance adds to a likeness, so that each seed keeps other segments


@dataclass(frozen=True, kw_only=True)
class ExcerptSettings(Group):
    excerpt_tokens: int = setting(64, "About so many tokens of a passage are kept, besides the answer's.", at_least=1)


@dataclass(slots=True)
class Excerpt(Window):
    positions: np.ndarray = field(kw_only=True)  # of its tokens, in the whole window


def likeness(question: list[int], segments: list[list[int]]) -> np.ndarray:
    """From 0 to 1, by the tokens and pairs of tokens that they share. One counts for less the more segments have it."""
    asked = [*dict.fromkeys(question), *dict.fromkeys(pairwise(question))]
    held = [{*segment, *pairwise(segment)} for segment in segments]
    shared = np.array([[term in terms for term in asked] for terms in held], float)  # [segments, terms]
    scores: np.ndarray = shared @ np.maximum(shared.sum(0), 1) ** -0.5
    return scores / (scores.max() or 1)


def excerpt_of(window: Window, tokens: int, seed: int) -> Window:
    last = len(window.ids) - 1  # the closing separator
    bounds = np.minimum(window.segments[window.segments >= window.passage_start], last)
    lengths = np.diff(bounds)
    if window.example < 0 or lengths.sum() <= tokens:
        return window
    is_span = window.kind == Kind.SPAN
    answer = is_span & (bounds[:-1] <= window.end) & (bounds[1:] > window.start)
    question = window.ids[1 : window.passage_start - 1].tolist()
    scores = likeness(question, [window.ids[start:end].tolist() for start, end in pairwise(bounds)])
    # The answer keeps its neighbours as a good match does, so that what stands around a segment does not give it away.
    scores = np.convolve(np.maximum(scores, answer), SPREAD)[len(SPREAD) // 2 :][: len(scores)]
    scores += np.random.default_rng([seed, window.example, window.first_token]).uniform(0, CHANCE, len(scores))

    others = np.array([place for place in np.argsort(-scores) if not answer[place]], int)
    kept = answer.copy()
    kept[others[lengths[others].cumsum() - lengths[others] / 2 <= tokens]] = True
    if not kept.any():
        return window
    positions = np.flatnonzero(np.r_[np.ones(window.passage_start, bool), kept.repeat(lengths), True])
    starts = np.r_[window.segments[window.segments < window.passage_start], bounds[:-1][kept]]
    cut = {
        "ids": window.ids[positions],
        "types": window.types[positions],
        "segments": np.r_[positions.searchsorted(starts), len(positions)],
        "start": int(positions.searchsorted(window.start)),
        "end": int(positions.searchsorted(window.end)),
    }
    return Excerpt(**{item.name: getattr(window, item.name) for item in fields(window)} | cut, positions=positions)


class Excerpts(Technique):
    settings_group = ExcerptSettings

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.seed = settings.seed

    def windows(self, windows: list[Window]) -> list[Window]:
        return [excerpt_of(window, self.settings.excerpt_tokens, self.seed) for window in windows]

    def inputs(self, windows: Sequence[Window]) -> Tensors:
        positions = [own.positions if isinstance(own, Excerpt) else np.arange(len(own.ids)) for own in windows]
        return {"positions": torch.from_numpy(np.concatenate(positions))}

    def passes(self, model: Model, batch: Batch) -> Iterator[Batch]:
        yield batch._replace(positions=batch.inputs["positions"])
