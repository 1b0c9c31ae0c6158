"""The batches of each step, packed ahead of time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from mrc_ds.data.batches import Batch
from mrc_ds.data.order import TrainingOrder, hide_sources, prefetched
from mrc_ds.data.store import WindowStore
from mrc_ds.data.windows import Window
from mrc_ds.settings.groups import TrainingSettings
from mrc_ds.system import ranks


class Step(NamedTuple):
    number: int  # from 1
    batches: list[Batch]  # this rank's passes
    windows: int  # over all ranks
    tokens: int  # this rank's


def feed(
    store: WindowStore,
    order: TrainingOrder,
    steps: range,
    pack: Callable[[list[Window]], Batch],
    settings: TrainingSettings,
) -> Iterator[Step]:
    def load(step: int) -> Step:
        passes = [
            [
                hide_sources(window, settings.source_dropout, settings.seed, order.epoch(step))
                for window in store.take(share)
            ]
            for share in order.shares(step, ranks.rank())
        ]
        batches = [pack(windows) for windows in passes]
        return Step(step, batches, len(order.windows(step)), sum(window.tokens for part in passes for window in part))

    return prefetched(load, steps)
