"""Looks inside a model as it reads one question: segment probabilities and attention."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mrc_ds.answering.reader import Reader
from mrc_ds.data.batches import Batch, pack
from mrc_ds.data.examples import Example
from mrc_ds.data.windows import Window
from mrc_ds.encoders.padded import PaddedEncoder
from mrc_ds.scoring.decoding import Answer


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
        assert isinstance(self.reader.model.encoder, PaddedEncoder)
        self.encoder = self.reader.model.encoder
        self.encoder.model.set_attn_implementation("eager")

    @torch.no_grad()
    def look(self, example: Example, answer: Answer) -> Insight:
        """At the first window that holds the prediction."""
        windows = list(self.reader.windower.cut([example]))
        holding = (
            w
            for w in windows
            if len(w.char_starts) and w.char_starts[0] <= answer.start <= answer.end <= w.char_ends[-1]
        )
        window, model = next(holding, windows[0]), self.reader.model
        batch = pack([window], model.spec.languages)
        details, tokens = model(batch).details, self._tokens(window.ids)
        layers = self.encoder.run(batch, model.segment_embeddings(batch), output_attentions=True).attentions
        maps = [
            ("The last layer's attention, mean over its heads", tokens, layer[0].mean(0))
            for layer in (layers or [])[-1:]
        ]
        maps += self._across_languages(window, batch, details.get("self_attended"))
        segment_logits = details.get("segment_logits")
        return Insight(
            [
                self._segment_text(example, window, *bounds)
                for bounds in zip(window.segments, window.segments[1:], strict=False)
            ],
            None if segment_logits is None else segment_logits.softmax(0).numpy(),
            [
                Attention(title, tokens, keys, weights[: len(tokens), : len(keys)].numpy())
                for title, keys, weights in maps
            ],
            [_segment_span(window, *bounds) for bounds in zip(window.segments, window.segments[1:], strict=False)],
        )

    def _across_languages(self, window: Window, batch: Batch, attended: Tensor | None) -> list[Any]:
        """softmax(Ã) for each translation."""
        if attended is None or batch.pairs is None:
            return []
        xlrc: Any = self.reader.model.head.get_submodule("xlrc")
        sources = [source for source in window.sources if source.language in self.reader.spec.languages]
        rows = batch.pairs.source_rows.split([len(source.ids) for source in sources])
        return [
            (
                f"XLRC's attention to the translation ({source.language})",
                self._tokens(source.ids),
                (attended[: len(window.ids)] @ attended[chosen].T * xlrc.scale).softmax(1),
            )
            for source, chosen in zip(sources, rows, strict=True)
        ]

    def _tokens(self, ids: np.ndarray) -> list[str]:
        return [self.reader.windower.tokenizer.backend.id_to_token(int(id)) or "" for id in ids]

    def _segment_text(self, example: Example, window: Window, start: int, end: int) -> str:
        first, last = start - window.passage_start, min(end - window.passage_start, len(window.char_ends))
        if first < 0 or last <= first:
            return example.question if start else self._tokens(window.ids[:1])[0]
        return example.context[window.char_starts[first] : window.char_ends[last - 1]]


def _segment_span(window: Window, start: int, end: int) -> tuple[int, int] | None:
    first, last = start - window.passage_start, min(end - window.passage_start, len(window.char_ends))
    return (int(window.char_starts[first]), int(window.char_ends[last - 1])) if 0 <= first < last else None
