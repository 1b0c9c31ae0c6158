"""What is kept of a model's output for one window, and those rows joined as `Logits`. It needs no torch."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mrc_ds.data.windows.windower import Window
from mrc_ds.outputs.contract import Output
from mrc_ds.runs.logits import Logits


class Row(NamedTuple):
    question: int
    passage_rows: slice
    spans: np.ndarray
    char_starts: np.ndarray
    char_ends: np.ndarray
    null: float
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, window: Window, spans: np.ndarray, further: Iterable[tuple[Output, np.ndarray]] = ()) -> "Row":
        """From the logits of all the window's tokens, and all its rows of each further output."""
        arrays: dict[str, np.ndarray] = {}
        for output, values in further:
            if output.rows == "token":
                arrays |= {
                    output.name: values[window.passage],
                    "first_tokens": np.full(1, window.first_token, np.int32),
                }
            elif output.rows == "segment":
                inside = (places := window.segment_places())[:, 0] >= 0
                questions = np.full(inside.sum(), window.example, np.int32)
                arrays |= {
                    output.name: values[inside],
                    "segment_places": places[inside],
                    "segment_questions": questions,
                }
            else:
                arrays[output.name] = values
        passage = spans[window.passage], window.char_starts, window.char_ends
        return cls(window.example, window.passage_rows, *passage, spans[0].sum(), arrays)

    def is_finite(self) -> bool:
        return all(np.isfinite(own).all() for own in (np.array(self.null), self.spans, *self.arrays.values()))


def joined(rows: Sequence[Row], ids: list[str], abstains: bool, outputs: tuple[str, ...] = ()) -> Logits:
    question, _, spans, char_starts, char_ends, null, arrays = zip(*rows, strict=True)
    return Logits(
        ids=ids,
        abstains=abstains,
        window_question=np.array(question, dtype=np.int32),
        window_offsets=np.cumsum([0, *map(len, spans)]),
        spans=np.concatenate(spans),
        char_starts=np.concatenate(char_starts),
        char_ends=np.concatenate(char_ends),
        null=np.array(null),
        arrays={name: np.concatenate([own[name] for own in arrays]) for name in arrays[0]},
        outputs=outputs,
    )
