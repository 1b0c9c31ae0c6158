"""Runs a model over windows, spread over the ranks, and collects the logits of each window once."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Protocol

import numpy as np
import torch

from mrc_ds.data.batches import Batch, pack
from mrc_ds.data.order import evaluation_batches, prefetched
from mrc_ds.data.windows import Window
from mrc_ds.modeling.model import ModelOutput
from mrc_ds.runs.logits import Logits
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.system import ranks, signals
from mrc_ds.system.errors import Failure
from mrc_ds.system.logs import progress


class Windows(Protocol):
    """A `WindowStore` or a `WindowList`."""

    tokens: np.ndarray
    examples: np.ndarray

    def take(self, indices: Sequence[int]) -> list[Window]: ...


class WindowList:
    def __init__(self, windows: list[Window]) -> None:
        self._windows = windows
        self.tokens = np.array([window.tokens for window in windows])
        self.examples = np.array([window.example for window in windows])

    def take(self, indices: Sequence[int]) -> list[Window]:
        return [self._windows[index] for index in indices]


@torch.no_grad()
def read_logits(
    model: Callable[[Batch], ModelOutput],
    spec: ModelSpec,
    windows: Windows,
    ids: list[str],
    *,
    device: torch.device,
    batch_size: int,
    filler: Window | None = None,
) -> Logits | None:
    """Given a `filler`, all ranks share the work and must call this together, and only rank 0 gets the result."""
    rank, size = (ranks.rank(), ranks.size()) if filler else (0, 1)
    batches = evaluation_batches(windows.examples, windows.tokens, batch_size)
    batches += [[]] * (-len(batches) % size)  # ZeRO-3 needs equally many passes on every rank
    mine = batches[rank::size]

    def load(indices: list[int]) -> tuple[list[Window], Batch]:
        taken = windows.take(indices)
        batch = pack(taken or [filler], spec.languages)  # type: ignore[list-item]
        return taken, batch.pinned(device)

    outputs = []
    with progress("predicting", len(mine), "batches") if len(mine) > 1 else nullcontext(lambda _: None) as advance:
        for taken, batch in prefetched(load, mine):
            output = model(batch.to(device))
            outputs.append((taken, output.logits, output.kinds))  # fetched later, so the GPU never waits for us
            advance(1)
            if filler:
                signals.stop_if_asked()

    rows = {}
    for indices, (taken, logits, kinds) in zip(mine, outputs, strict=True):
        by_window = np.split(logits.float().cpu().numpy(), np.cumsum([len(window.ids) for window in taken]))
        verdicts = np.zeros((len(taken), 0), np.float32) if kinds is None else kinds.float().cpu().numpy()
        for index, window, spans, verdict in zip(indices, taken, by_window, verdicts, strict=False):
            passage = spans[window.passage_start : window.passage_start + len(window.char_starts)]
            rows[index] = passage, window.char_starts, window.char_ends, spans[0].sum(), verdict
    for share in ranks.gather(rows) if filler else []:
        rows |= share
    spans, char_starts, char_ends, null, verdicts = zip(*(rows[index] for index in range(len(rows))), strict=True)
    if not np.isfinite(null).all() or not all(np.isfinite(part).all() for part in spans):
        raise Failure("The model's logits are not finite. Try --precision bf16 or fp32.")
    if rank:
        return None
    return Logits(
        ids=ids,
        abstains=spec.abstains,
        window_question=np.asarray(windows.examples, dtype=np.int32),
        window_offsets=np.cumsum([0, *map(len, spans)]),
        spans=np.concatenate(spans),
        char_starts=np.concatenate(char_starts),
        char_ends=np.concatenate(char_ends),
        null=np.array(null),
        kinds=np.stack(verdicts),
    )
