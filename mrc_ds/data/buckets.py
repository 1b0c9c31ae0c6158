"""Batches of a few fixed shapes, for CUDA graphs. Filler windows of weight 0 take up the slack.

The shapes are settled before training, from a sample of its passes. A pass that fits none is cut in two.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from mrc_ds.data.batches import Batch, Pairs, Ragged
from mrc_ds.data.windows.windower import Window

Pack = Callable[[Sequence[Window]], Batch]
_QUANTILES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0)  # of the sample's sizes
_SMALLEST = 0.6  # of the median: for the halves of a pass, and an epoch's last batch
_ROUNDING = 16  # rows


class Room(NamedTuple):
    """The fixed shape of one `Ragged`."""

    runs: int
    rows: int
    longest: int

    def holds(self, runs: int, rows: int) -> bool:
        """Whether at least one filler run, each of 1 to `longest` rows, can make up the rest."""
        spare = self.runs - runs
        return (spare > 0 or self.runs == 0) and spare <= self.rows - rows <= spare * self.longest

    def fillers(self, runs: int, rows: int) -> np.ndarray:
        """Their lengths."""
        spare, slack = self.runs - runs, self.rows - rows
        return (slack + np.arange(spare)) // max(spare, 1)

    def filled(self, lengths: np.ndarray) -> Ragged:
        return Ragged.of(np.concatenate([lengths, self.fillers(len(lengths), lengths.sum())]), self.longest)


class Bucket(NamedTuple):
    targets: Room  # tokens
    segments: Room
    sources: Room  # tokens of the translations that are not among the targets
    pair_targets: Room
    pair_sources: Room

    def holds(self, load: np.ndarray) -> bool:
        return all(room.holds(*used) for room, used in zip(self, load.tolist(), strict=True))


class Piece(NamedTuple):
    """A pass, or a part of one, in the shape of its bucket."""

    bucket: Bucket
    batch: Batch


def _load(windows: Sequence[Window], pack: Pack) -> np.ndarray:
    """[5, 2]: the runs and rows that the windows take up in each room of a bucket."""
    if not windows:
        return np.zeros((len(Bucket._fields), 2), np.int64)
    batch = pack(windows)
    targets, pairs = batch.targets, batch.pairs
    return np.array(
        [
            *((runs.runs, runs.rows) for runs in (targets, batch.segments)),
            (batch.windows.runs - targets.runs, batch.windows.rows - targets.rows),
            *([(runs.runs, runs.rows) for runs in (pairs.targets, pairs.sources)] if pairs else [(0, 0)] * 2),
        ]
    )


@dataclass(frozen=True)
class Ladder:
    buckets: tuple[Bucket, ...]  # from small to large. The last holds any one window with its translations
    pack: Pack
    languages: int

    @classmethod
    def plan(
        cls, sample: Sequence[Sequence[Window]], pack: Pack, *, languages: int, longest: int, max_segments: int
    ) -> "Ladder":
        """No window, nor any translation's, may have more than `longest` tokens or `max_segments` segments."""
        loads = np.array([_load(windows, pack) for windows in sample])
        runs, rows = loads.transpose(2, 0, 1)  # each [passes, 5]
        limits = np.array([longest, max_segments, longest, longest, longest])
        alone = np.array([1, 1, languages, languages, languages])  # the most runs that one window brings
        most = np.maximum(runs.max(0), alone)
        # The encoder reads only the targets and sources. Other rooms are cheap, and get a margin so as not to decide.
        margin = np.array([0, 1, 0, 1, 1]) * (1 + most // 8) * limits // 2
        for further in itertools.count(2):
            room_runs = (most + most // 8 + further) * (alone > 0)
            needs = rows + room_runs - runs  # a filler run has at least one row
            sizes = np.vstack([_SMALLEST * np.median(needs, 0), np.quantile(needs, _QUANTILES, 0)]) + margin
            sizes[-1] = np.maximum(sizes[-1], alone * limits + room_runs)
            sizes = _ROUNDING * np.ceil(np.maximum(sizes, room_runs) / _ROUNDING).astype(np.int64) * (alone > 0)
            buckets = [Bucket(*map(Room, room_runs.tolist(), size, limits.tolist())) for size in sizes.tolist()]
            # The fillers must fill the last bucket around the shortest window, and some bucket around each pass.
            fills_last = (sizes[-1] <= (room_runs - alone) * limits).all()
            if fills_last and all(any(bucket.holds(load) for bucket in buckets) for load in loads):
                break
        return cls(tuple(dict.fromkeys(buckets)), pack, languages)

    def pieces(self, windows: Sequence[Window]) -> list[Piece]:
        """Their losses, and their gradients, add up to those of the windows."""
        load = _load(windows, self.pack)
        if bucket := next((bucket for bucket in self.buckets if bucket.holds(load)), None):
            return [Piece(bucket, self._padded(windows, load, bucket))]
        if len(windows) < 2:
            raise ValueError("A window is longer than the buckets were planned for.")
        return self.pieces(windows[::2]) + self.pieces(windows[1::2])

    def blank(self, bucket: Bucket) -> Batch:
        """Nothing but fillers."""
        return self._padded([], _load([], self.pack), bucket)

    def _padded(self, windows: Sequence[Window], load: np.ndarray, bucket: Bucket) -> Batch:
        fillers = [
            Window(-1, np.zeros(length, np.int32), np.zeros(length, np.int8), np.array([0, *[length] * segments]))
            for length, segments in zip(
                bucket.targets.fillers(*load[0]), bucket.segments.fillers(*load[1]), strict=True
            )
        ]
        batch = self.pack([*windows, *fillers])
        targets = bucket.targets.filled(_lengths(batch.targets))
        batch = batch._replace(targets=targets, segments=bucket.segments.filled(_lengths(batch.segments)))
        if not self.languages:
            return batch._replace(windows=targets)

        sources = bucket.sources.fillers(*load[2])
        blanks = torch.zeros(int(sources.sum()), dtype=batch.ids.dtype)
        return batch._replace(
            ids=torch.cat([batch.ids, blanks]),
            types=torch.cat([batch.types, blanks]),
            positions=torch.cat([batch.positions, blanks]),
            windows=Ragged.of(np.concatenate([_lengths(batch.windows), sources]), bucket.targets.longest),
            pairs=self._padded_pairs(batch.pairs, bucket, first_filler=int(load[0, 1])),
        )

    def _padded_pairs(self, pairs: Pairs | None, bucket: Bucket, first_filler: int) -> Pairs:
        """A filler pair reads from, and writes to, only the rows of filler windows."""
        nothing = torch.zeros(0, dtype=torch.int64)
        pairs = pairs or Pairs(Ragged.of([]), nothing, Ragged.of([]), nothing, nothing)
        target_rows, source_rows = (
            first_filler + torch.arange(room.rows - runs.rows) % (bucket.targets.rows - first_filler)
            for room, runs in ((bucket.pair_targets, pairs.targets), (bucket.pair_sources, pairs.sources))
        )
        return Pairs(
            targets=bucket.pair_targets.filled(_lengths(pairs.targets)),
            target_rows=torch.cat([pairs.target_rows, target_rows]),
            sources=bucket.pair_sources.filled(_lengths(pairs.sources)),
            source_rows=torch.cat([pairs.source_rows, source_rows]),
            slots=torch.cat([pairs.slots, target_rows * self.languages]),
        )


def _lengths(runs: Ragged) -> np.ndarray:
    return np.diff(runs.offsets.numpy())
