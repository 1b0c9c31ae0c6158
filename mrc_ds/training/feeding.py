"""The batches of each step, packed ahead of time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from mrc_ds.data.batches import Batch
from mrc_ds.data.buckets import Piece
from mrc_ds.data.order import TrainingOrder, hide_sources, prefetched
from mrc_ds.data.windows.store import WindowStore
from mrc_ds.data.windows.windower import Window
from mrc_ds.settings.groups import TrainingSettings
from mrc_ds.system import ranks

Pass = Batch | list[Piece]  # the pieces are for CUDA graphs


class Step(NamedTuple):
    number: int  # from 1
    batches: list[Pass]  # this rank's passes
    windows: int  # over all ranks
    tokens: int  # this rank's


def passes_of(
    store: WindowStore, order: TrainingOrder, step: int, rank: int, settings: TrainingSettings
) -> list[list[Window]]:
    chance, epoch = settings.source_dropout, order.epoch(step)
    shares = map(store.take, order.shares(step, rank))
    return [[hide_sources(window, chance, settings.seed, epoch) for window in share] for share in shares]


def feed(
    store: WindowStore,
    order: TrainingOrder,
    steps: range,
    pack: Callable[[list[Window]], Pass],
    settings: TrainingSettings,
) -> Iterator[Step]:
    def load(step: int) -> Step:
        passes = passes_of(store, order, step, ranks.rank(), settings)
        batches = [pack(windows) for windows in passes]
        return Step(step, batches, len(order.windows(step)), sum(window.tokens for part in passes for window in part))

    return prefetched(load, steps)
