"""What an output says of itself, whether it ships or is a user's: its labels, its layer and loss, and its decoding.

An ONNX model answers without torch. So the methods that run in training import it themselves.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mrc_ds.data.examples import Example
from mrc_ds.data.windows.tokens import Tokens
from mrc_ds.data.windows.windower import Window
from mrc_ds.outputs.answer import Answer, Decisions, Decoded
from mrc_ds.runs.logits import Level, Logits, Rows
from mrc_ds.system.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mrc_ds.data.batches import Batch
    from mrc_ds.heads.contract import HeadConfig

IGNORED = -1  # the label of a row that counts for nothing in the loss


class Output:
    """Only `name` has no default. Without `labels` it learns nothing, and without `describe` no answer shows it."""

    name: ClassVar[str]  # of its array: in the model's output, the stored logits, the ONNX graph and `Answer.outputs`
    rows: ClassVar[Level] = "token"  # it has a row for each token, segment or window
    columns: ClassVar[int] = 1  # one is a chance from 0 to 1, and more are classes
    can_be_replayed: ClassVar[bool] = False  # by a CUDA graph: its `forward` and `loss` read no value of a tensor

    @property
    def layer_name(self) -> str:
        """Under which its weights are stored."""
        return f"output_{self.name}"

    @property
    def loss_name(self) -> str:
        return self.name

    def labels(self, example: Example, window: Window, passage: Tokens) -> np.ndarray | None:
        """One for each row of a training window of a labelled question. `passage` has all the passage's tokens."""
        return None

    def pack(self, batch: "Batch", windows: Sequence[Window]) -> "Batch":
        """Puts the windows' labels into `batch.labels`. Those of a window without any are IGNORED."""
        import torch

        labels = [window.labels.get(self.name, np.full(window.count(self.rows), IGNORED)) for window in windows]
        return batch._replace(labels=batch.labels | {self.name: torch.from_numpy(np.concatenate(labels, dtype="f4"))})

    def layer(self, config: "HeadConfig") -> "nn.Module":
        return config.linear(config.width, self.columns)

    def forward(self, layer: "nn.Module", hidden: "Tensor", batch: "Batch") -> "Tensor":
        """From the encoder's output for the target windows [Tt, h] to [rows, columns]."""
        from mrc_ds.ops.pooling import segment_mean

        if self.rows == "segment":
            hidden = segment_mean(hidden, batch.segment_offsets)
        elif self.rows == "window":
            hidden = hidden.index_select(0, batch.targets.offsets[:-1])  # [CLS]
        values: Tensor = layer(hidden)
        return values

    def loss(self, values: "Tensor", batch: "Batch") -> "Tensor":
        """[B]: the mean cross-entropy over each window's labelled rows."""
        import torch
        from torch.nn import functional

        wide, labels = values.to(torch.promote_types(values.dtype, torch.float32)), batch.labels[self.name]
        if self.columns == 1:
            losses = functional.binary_cross_entropy_with_logits(wide[:, 0], labels.to(wide.dtype), reduction="none")
        else:
            losses = functional.cross_entropy(wide, labels.long(), ignore_index=IGNORED, reduction="none")
        counts = labels != IGNORED
        if self.rows == "window":
            return losses * counts
        runs = batch.targets if self.rows == "token" else batch.segments
        return runs.pad(losses * counts).sum(1) / runs.pad(counts).sum(1).clamp(min=1)

    def decide(self, decisions: Decisions, logits: Logits) -> Decisions:
        """Its say in whether each question gets a span, a yes, a no or no answer."""
        return decisions

    def add_to(self, decoded: Decoded, logits: Logits, contexts: Sequence[str]) -> Decoded:
        """Once the answers are ranked. This gives each of them, and each part, what `describe` says of it."""
        for question, context in enumerate(contexts):
            rows = logits.rows_of(self.name, self.rows, question)
            for answers in (decoded.answers[question], decoded.parts[question]):
                for place, answer in enumerate(answers):
                    if (found := self.describe(answer, rows, context)) is not None:
                        answers[place] = replace(answer, outputs=answer.outputs | {self.name: found})
        return decoded

    def describe(self, answer: Answer, rows: Rows, context: str) -> Any:
        """What `answer.outputs[name]` holds, which JSON must be able to write. None leaves it out."""
        return None


def labels_of(outputs: Sequence[Output], example: Example, window: Window, passage: Tokens) -> dict[str, np.ndarray]:
    found = {}
    for output in outputs:
        if (labels := output.labels(example, window, passage)) is not None:
            found[output.name], count = np.asarray(labels, np.float32), window.count(output.rows)
            if found[output.name].shape != (count,):
                raise UserError(
                    f"{type(output).__name__}.labels must give one number for each {output.rows}. A window of the "
                    f"question {example.id} has {count}, and got the shape {list(np.shape(labels))}."
                )
    return found
