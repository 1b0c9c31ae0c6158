"""Looks inside a model as it reads one question: segment probabilities and attention."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.heads.contract import AttentionView, SegmentView


class Attention(NamedTuple):
    title: str
    queries: list[str]
    keys: list[str]
    weights: np.ndarray  # [queries, keys]


class Insight(NamedTuple):
    segments: list[str]
    segment_probabilities: np.ndarray | None  # [segments, 2]: of holding the answer's start, and its end
    attention: list[Attention]
    segment_spans: list[tuple[int, int] | None]  # in the passage; None for [CLS] and the question


class Inspector:
    def __init__(self, model: Path, trust_remote_code: bool) -> None:
        """Fused attention keeps no weights, so this runs the transformers model, which equals the packed one."""
        self.reader = Reader.from_pretrained(
            model, device="cpu", packed_encoder=False, trust_remote_code=trust_remote_code
        )

    @torch.no_grad()
    def look(self, example: Example, answer: tuple[int, int] | None) -> Insight:
        """At the first window that holds `answer`, which is a start and an end in the passage."""
        windows = list(self.reader.windower.cut([example]))
        holding = (
            w
            for w in windows
            if answer and len(w.char_starts) and w.char_starts[0] <= answer[0] <= answer[1] <= w.char_ends[-1]
        )
        window, model = next(holding, windows[0]), self.reader.model
        batch, tokens = model.pack([window]), self._tokens(window.ids)
        views = model.head.report_views(model(batch).details, batch)
        last = model.encoder.last_attention(batch, model.added_embeddings(batch))
        maps = [("The last layer's attention, mean over its heads", tokens, last)] if last is not None else []
        maps += [
            (view.title, self._tokens(batch.ids[view.key_rows].numpy()), view.weights)
            for view in views
            if isinstance(view, AttentionView)
        ]
        spans = [(start, end) if start >= 0 else None for start, end in window.segment_places().tolist()]
        return Insight(
            [
                example.context[slice(*span)] if span else example.question if number else tokens[0]
                for number, span in enumerate(spans)
            ],
            next((view.probabilities.numpy() for view in views if isinstance(view, SegmentView)), None),
            [
                Attention(title, tokens, keys, weights[: len(tokens), : len(keys)].numpy())
                for title, keys, weights in maps
            ],
            spans,
        )

    def _tokens(self, ids: np.ndarray) -> list[str]:
        return [self.reader.windower.tokenizer.backend.id_to_token(int(id)) or "" for id in ids]
