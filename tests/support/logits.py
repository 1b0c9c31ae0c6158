"""Logits that are written by hand."""

import numpy as np

from mrc_ds.runs.logits import Logits

CONTEXT = "".join(map(chr, range(0x4E00, 0x4E00 + 60)))  # a token to a character


def logits_of(windows, abstains=False, kinds=None):
    """Each window is (question, first token, [tokens, 2] logits, null score)."""
    question, first, spans, null = zip(*windows, strict=True)
    starts = np.concatenate([np.arange(at, at + len(part)) for at, part in zip(first, spans, strict=True)]).astype(
        np.int32
    )
    return Logits(
        ids=[str(number) for number in range(max(question) + 1)],
        abstains=abstains,
        window_question=np.array(question),
        window_offsets=np.cumsum([0, *map(len, spans)]),
        spans=np.concatenate(spans).astype(np.float64).reshape(-1, 2),
        char_starts=starts,
        char_ends=starts + 1,
        null=np.array(null, dtype=float),
        arrays={} if kinds is None else {"kinds": np.array(kinds, dtype=float)},
    )
