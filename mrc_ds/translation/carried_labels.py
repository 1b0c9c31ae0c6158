"""Carried labels: finds in a translation the answers of its original, by word alignment."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mrc_ds.data.batches import pack
from mrc_ds.data.examples import NOWHERE, Example, Kind, Reference
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.data.windows.windower import Windower
from mrc_ds.data.words import is_word_boundary
from mrc_ds.modeling.builder import ModelFolder, load_encoder
from mrc_ds.modeling.carried_answers import Passage
from mrc_ds.modeling.trained_model import answering_dtype
from mrc_ds.ops.alignment import Alignment
from mrc_ds.ops.attention import without_cudnn_attention
from mrc_ds.settings.groups import AnswerSettings, Precision, WindowSettings
from mrc_ds.system.devices import not_finite

_LONGEST_WINDOW = 512
_SHARE_OF_PEAK = 0.2  # a token with less than this share of the highest r counts against a span


class Label(NamedTuple):
    references: list[Reference]  # empty for no answer
    confidence: float  # from 0 to 1


class Labeller:
    def __init__(
        self,
        model: Path,
        device: torch.device,
        batch_size: int,
        trust_remote_code: bool = False,
        precision: Precision | None = None,
    ) -> None:
        folder = ModelFolder.open(model, trust_remote_code)
        self.device, self.batch_size = device, batch_size
        self.encoder = load_encoder(folder, device, answering_dtype(folder, device, precision)).eval()
        length = min(self.encoder.max_length or _LONGEST_WINDOW, _LONGEST_WINDOW)
        self.windower = Windower(TextTokenizer.of(folder.tokenizer()), WindowSettings(max_seq_length=length))

    @torch.no_grad()
    def passages(self, texts: Iterable[str]) -> dict[str, Passage]:
        """Each distinct text is encoded once, with no question."""
        distinct = list(dict.fromkeys(texts))
        windows = list(self.windower.cut([Example("", "", text) for text in distinct]))
        states: list[torch.Tensor] = []
        for start in range(0, len(windows), self.batch_size):
            taken = windows[start : start + self.batch_size]
            with without_cudnn_attention(self.device):
                middle = self.encoder.middle(pack(taken).to(self.device))
            if not middle.isfinite().all():
                raise not_finite("The aligning model's states", self.device, middle.dtype)
            states += middle.split([len(window.ids) for window in taken])
        by_text = groupby(zip(windows, states, strict=True), lambda pair: pair[0].example)
        return {distinct[number]: Passage.of(*zip(*pairs, strict=True)) for number, pairs in by_text}

    def labels(self, pairs: Sequence[tuple[Example, str]], min_confidence: float) -> list[Label]:
        """For each labelled example and its translated passage. A further reference stays only if it is sure enough."""
        passages = self.passages(text for example, translated in pairs for text in (example.context, translated))
        return [
            _label(example, translated, passages[example.context], passages[translated], min_confidence)
            for example, translated in pairs
        ]


def _label(example: Example, translated: str, source: Passage, target: Passage, min_confidence: float) -> Label:
    if not len(source.states) or not len(target.states):
        return Label([], 0.0)
    alignment = Alignment(target.states, source.states)
    if alignment.likeness() < AnswerSettings.xlrc_carry_floor:  # it is the translation of some other passage
        return Label([], 0.0)
    if example.kind is not Kind.SPAN:
        return Label([] if example.kind is Kind.NONE else [Reference(example.kind.name, NOWHERE)], 1.0)
    found: dict[Reference, float] = {}
    originals = example.parts if example.has_parts else dict.fromkeys(example.references or ())
    for span in filter(None, (source.span_between(original.start, original.end) for original in originals)):
        found.setdefault(*best_span(alignment.shares(span).cpu().numpy(), target, translated))
    if example.has_parts:  # an answer that lacks a part would teach that it is none, so the least sure one decides
        return Label(list(found), min(found.values(), default=0.0))
    sure = {reference: confidence for reference, confidence in found.items() if confidence >= min_confidence}
    return Label(list(sure), next(iter(sure.values()), max(found.values(), default=0.0)))


def best_span(shares: np.ndarray, target: Passage, text: str) -> tuple[Reference, float]:
    """The span of whole words with the largest Σ (r − 0.2 · max r), and how well it agrees with r."""
    starts, ends = target.tokens.starts.tolist(), target.tokens.ends.tolist()
    visible = target.tokens.ends > target.tokens.starts
    may_start, may_end = (visible & [is_word_boundary(text, at) for at in places] for places in (starts, ends))
    sums = np.concatenate([[0], np.cumsum(shares - _SHARE_OF_PEAK * shares.max(), dtype=np.float64)])
    before = np.where(may_start, sums[:-1], np.inf)
    gains = np.where(may_end, sums[1:] - np.minimum.accumulate(before), -np.inf)
    last = int(gains.argmax())
    first = int(before[: last + 1].argmin())
    agreement = 2 * shares[first : last + 1].sum() / (last + 1 - first + shares.sum())
    return Reference(text[starts[first] : ends[last]], starts[first]), float(agreement * np.isfinite(gains[last]))
