"""Batches of a few fixed shapes, for CUDA graphs. Filler windows of weight 0 take up the slack."""

import numpy as np
import torch

from mrc_ds.data.batches import Batch, Ragged, pack
from mrc_ds.data.windows import Window

TOKENS_PER_SEGMENT = 8  # CMRC has about 14, so the number of segments rarely needs a bucket of its own


def pack_to_bucket(windows: list[Window], *, per_pass: int, max_length: int) -> Batch:
    """Always `per_pass + 1` windows, a multiple of `max_length` tokens, and segments in proportion."""
    fillers = per_pass + 1 - len(windows)
    real = sum(len(window.ids) for window in windows)
    tokens = -(-(real + fillers) // max_length) * max_length
    lengths = [len(part) for part in np.array_split(np.empty(tokens - real), fillers)]
    used = sum(len(window.segments) - 1 for window in windows) + fillers
    unit = -(-tokens // TOKENS_PER_SEGMENT)
    segments = -(-used // unit) * unit
    padding = [
        Window(-1, np.zeros(length, np.int32), np.zeros(length, np.int8), np.array([0, length])) for length in lengths
    ]
    padding[-1].segments = np.pad(padding[-1].segments, (0, segments - used), "edge")  # empty segments
    batch = pack([*windows, *padding])

    def fixed(runs: Ragged, longest: int) -> Ragged:
        return Ragged.of(torch.diff(runs.offsets).numpy(), longest)

    by_window = fixed(batch.windows, max_length)
    return batch._replace(windows=by_window, targets=by_window, segments=fixed(batch.segments, segments))
