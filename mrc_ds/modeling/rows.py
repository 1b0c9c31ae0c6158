"""What is kept of a model's output for one window, and those rows joined as `Logits`. It needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mrc_ds.data.windows.windower import Window
from mrc_ds.runs.logits import Logits, Tags


class Row(NamedTuple):
    question: int
    passage_rows: slice
    spans: np.ndarray
    char_starts: np.ndarray
    char_ends: np.ndarray
    null: float
    kinds: np.ndarray
    tags: np.ndarray | None

    @classmethod
    def of(cls, window: Window, spans: np.ndarray, kinds: np.ndarray, tags: np.ndarray | None = None) -> "Row":
        """`spans` has the start and end logits of all the window's tokens, and `tags` those of the tagging layer."""
        passage = spans[window.passage], window.char_starts, window.char_ends
        tags = None if tags is None else tags[window.passage]
        return cls(window.example, window.passage_rows, *passage, spans[0].sum(), kinds, tags)

    def is_finite(self) -> bool:
        outputs = self.null, self.spans, self.kinds, self.tags
        return all(np.isfinite(values).all() for values in outputs if values is not None)


def joined(rows: Sequence[Row], ids: list[str], abstains: bool) -> Logits:
    question, places, spans, char_starts, char_ends, null, kinds, tags = zip(*rows, strict=True)
    first_tokens = np.array([place.start for place in places], dtype=np.int32)
    return Logits(
        ids=ids,
        abstains=abstains,
        window_question=np.array(question, dtype=np.int32),
        window_offsets=np.cumsum([0, *map(len, spans)]),
        spans=np.concatenate(spans),
        char_starts=np.concatenate(char_starts),
        char_ends=np.concatenate(char_ends),
        null=np.array(null),
        kinds=np.stack(kinds),
        tags=None if tags[0] is None else Tags(np.concatenate(tags), first_tokens),
    )
