"""The kind of answer: a span, yes, no or none, from each window's [CLS]. A model has it if its data says yes or no."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mrc_ds.data.examples import Kind
from mrc_ds.data.windows.windower import Window
from mrc_ds.outputs.answer import Decisions
from mrc_ds.outputs.contract import Output
from mrc_ds.runs.logits import Logits

if TYPE_CHECKING:
    from mrc_ds.data.batches import Batch


class KindOfAnswer(Output):
    name, rows, columns, can_be_replayed = "kinds", "window", len(Kind), True
    layer_name = loss_name = "verdict"

    def pack(self, batch: "Batch", windows: Sequence[Window]) -> "Batch":
        """The windower gives every window its kind, a translation's too."""
        return batch._replace(labels=batch.labels | {self.name: batch.kinds})

    def decide(self, decisions: Decisions, logits: Logits) -> Decisions:
        """A question's chances are the mean of its windows'."""
        values, kinds = logits.arrays[self.name], np.zeros_like(decisions.kinds)
        odds = np.exp(values - values.max(axis=1, keepdims=True))
        np.add.at(kinds, logits.window_question, odds / odds.sum(axis=1, keepdims=True))
        return decisions._replace(kinds=kinds / kinds.sum(axis=1, keepdims=True))
