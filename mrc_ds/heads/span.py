"""The baseline: one linear layer scores each token as the answer's start and as its end."""

from dataclasses import dataclass, field

from torch import Tensor

from mrc_ds.data.batches import Batch
from mrc_ds.heads.contract import Head, HeadConfig, HeadOutput


@dataclass
class Features:
    """What a method may read and change on the way from the encoder to the span layer."""

    hidden: Tensor  # [T, h]: the encoder's output, translations included
    target: Tensor  # [Tt, h]: its rows for the target windows
    tokens: Tensor  # [Tt, h]: what the span layer will read
    added_logits: list[Tensor] = field(default_factory=list)  # each [Tt, 2]
    losses: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    details: dict[str, Tensor] = field(default_factory=dict)


class SpanHead(Head):
    """A method extends `refine` and calls `super()` first, so that any of them can be joined by +."""

    has_fixed_shapes = True

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.span = config.linear(config.width, 2)

    def refine(self, features: Features, batch: Batch) -> None:
        """The baseline reads the encoder's output as it is."""

    def forward(self, hidden: Tensor, batch: Batch) -> HeadOutput:
        target = hidden if batch.pairs is None else hidden[: batch.targets.rows]
        features = Features(hidden, target, tokens=target)
        self.refine(features, batch)
        logits = sum(features.added_logits, self.span(features.tokens))
        return HeadOutput(logits, features.losses, features.weights, features.details)
