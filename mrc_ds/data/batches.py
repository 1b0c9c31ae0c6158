"""The one layout that every model reads: a flat run of tokens, and offsets into it. All index work is done here.

T counts all tokens, B the target windows and Tt their tokens, S the segments. Target windows come first.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mrc_ds.data.windows.windower import Source, Window


class Ragged(NamedTuple):
    """Consecutive runs of rows, such as the tokens of each window."""

    offsets: Tensor  # [n + 1], int32: where each run starts, then the number of rows
    slots: Tensor  # [rows]: each row's place in a padded [n * longest] layout
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray, longest: int | None = None) -> "Ragged":
        sizes = np.asarray(lengths, dtype=np.int64)
        longest = longest or int(sizes.max(initial=0))
        slots = _counting(sizes, np.arange(len(sizes)) * longest)
        return cls(torch.from_numpy(_offsets(sizes).astype(np.int32)), torch.from_numpy(slots), longest)

    @property
    def runs(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def rows(self) -> int:
        return self.slots.shape[0]

    def pad(self, values: Tensor, fill: float = 0) -> Tensor:
        """[rows, ...] to [n, longest, ...]."""
        padded = values.new_full((self.runs * self.longest, *values.shape[1:]), fill)
        return padded.index_copy_(0, self.slots, values).unflatten(0, (self.runs, self.longest))

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.slots)


class Pairs(NamedTuple):
    """Each target window beside each of its source windows."""

    targets: Ragged
    target_rows: Tensor  # the pairs' target tokens, as rows of [T]
    sources: Ragged
    source_rows: Tensor
    slots: Tensor  # for each of target_rows, its place in [Tt * languages]


class Shares(NamedTuple):
    """The span's labels in a model that gives answers of several spans."""

    token_shares: Tensor  # [Tt, 2]: of its window's starts, and of its ends. Each part has an equal share
    segment_shares: Tensor  # [S, 2]: the same for the segments


class Batch(NamedTuple):
    ids: Tensor  # [T]
    types: Tensor  # [T]
    positions: Tensor  # [T]: from 0 in each window
    windows: Ragged  # tokens by window, sources included
    targets: Ragged  # tokens by target window
    segment_offsets: Tensor  # [S + 1], int32: where each segment starts among the tokens
    segments: Ragged  # segments by target window
    segment_numbers: Tensor  # [Tt]: each token's segment, from 0 in each window
    span_labels: Tensor  # [B, 2]: the answer's first and last token, within the window
    segment_labels: Tensor  # [B, 2]: their segments
    kinds: Tensor  # [B]: a `Kind`
    weights: Tensor  # [B]: 0 for a filler window and for a translation's, else 1
    pairs: Pairs | None
    translation_weights: Tensor  # [B]: the weight of a translation's own loss, else 0
    inputs: dict[str, Tensor]  # what the run's techniques have added
    labelled: Tensor  # [B]: 0 for a window whose question has no label, else 1
    labels: dict[str, Tensor]  # those of further outputs, by name, each with one for every row
    parts: Shares | None = None  # then `span_labels` and `segment_labels` are those of each window's first part
    push: Tensor | None = None  # [T, embedding width], in fp32: what a technique adds to the word embeddings

    def pushed(self, push: Tensor) -> "Batch":
        return self._replace(push=push if self.push is None else self.push + push)

    def with_shares(self, token_shares: np.ndarray) -> "Batch":
        by_token, lengths = torch.from_numpy(token_shares), self.segment_offsets.diff()
        by_segment = torch.zeros(len(lengths), 2).index_add_(0, torch.repeat_interleave(lengths), by_token)
        return self._replace(parts=Shares(by_token, by_segment))

    def map(self, change: Callable[[Tensor], Any]) -> "Batch":
        changed: Batch = tree_map_only(Tensor, change, self)
        return changed

    def pinned(self, device: torch.device) -> "Batch":
        """Ready to be copied to a GPU without waiting. It may be called from any thread."""
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):
            return self.map(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        return self if device.type == "cpu" else self.map(lambda tensor: tensor.to(device, non_blocking=True))


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)])


def _counting(lengths: np.ndarray, starts: np.ndarray | int = 0) -> np.ndarray:
    """For each run, the numbers from its start onward: lengths [2, 3] and starts [0, 10] give 0 1 10 11 12."""
    return np.arange(lengths.sum()) + np.repeat(starts - _offsets(lengths)[:-1], lengths)


def _content(run: Window | Source) -> tuple[bytes, bytes]:
    return run.ids.tobytes(), run.types.tobytes()


def pack(windows: Sequence[Window], languages: Sequence[str] = (), *, share_translations: bool = False) -> Batch:
    """Sources in other than the model's `languages` are left out. One that several windows share is packed once.

    With `share_translations`, a source that also stands among `windows` is read from there.
    """
    runs: list[Window | Source] = list(windows)
    places = {_content(run): place for place, run in enumerate(runs) if share_translations and run.language}
    pairs = []  # target window, source window, language
    for target, window in enumerate(windows):
        for source in window.sources:
            if source.language in languages:
                place = places.setdefault(_content(source), len(runs))
                if place == len(runs):
                    runs.append(source)
                pairs.append((target, place, languages.index(source.language)))

    lengths = np.array([len(run.ids) for run in runs])
    segment_counts = np.array([len(window.segments) - 1 for window in windows])
    segment_lengths = np.concatenate([np.diff(window.segments) for window in windows])
    segment_numbers = np.repeat(_counting(segment_counts), segment_lengths)
    span_labels = np.array([(window.start, window.end) for window in windows])
    everything = Ragged.of(lengths)
    return Batch(
        ids=torch.from_numpy(np.concatenate([run.ids for run in runs], dtype=np.int64)),
        types=torch.from_numpy(np.concatenate([run.types for run in runs], dtype=np.int64)),
        positions=torch.from_numpy(_counting(lengths)),
        windows=everything,
        targets=Ragged.of(lengths[: len(windows)]) if pairs else everything,
        segment_offsets=torch.from_numpy(_offsets(segment_lengths).astype(np.int32)),
        segments=Ragged.of(segment_counts),
        segment_numbers=torch.from_numpy(segment_numbers),
        span_labels=torch.from_numpy(span_labels),
        segment_labels=torch.from_numpy(segment_numbers[span_labels + _offsets(lengths)[: len(windows), None]]),
        kinds=torch.tensor([int(window.kind) for window in windows]),
        weights=torch.tensor([float(window.example >= 0 and not window.language) for window in windows]),
        pairs=_pairs(np.array(pairs), lengths, len(languages)) if pairs else None,
        translation_weights=torch.tensor([window.weight * bool(window.language) for window in windows]),
        inputs={},
        labels={},
        labelled=torch.tensor([float(window.labelled) for window in windows]),
    )


def _pairs(pairs: np.ndarray, lengths: np.ndarray, languages: int) -> Pairs:
    target, source, language = pairs.T
    starts = _offsets(lengths)
    target_rows = _counting(lengths[target], starts[target])
    return Pairs(
        targets=Ragged.of(lengths[target]),
        target_rows=torch.from_numpy(target_rows),
        sources=Ragged.of(lengths[source]),
        source_rows=torch.from_numpy(_counting(lengths[source], starts[source])),
        slots=torch.from_numpy(target_rows * languages + np.repeat(language, lengths[target])),
    )
