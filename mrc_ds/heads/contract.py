"""What every head is given, gives back and says of itself, whether it ships or is a user's."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from mrc_ds.data.batches import Batch, Ragged
from mrc_ds.settings.groups import Scoring
from mrc_ds.settings.head import HeadSettings
from mrc_ds.settings.schema import Group


class HeadConfig(NamedTuple):
    """A head's one constructor argument: the encoder's shape, and the run's settings."""

    width: int
    heads: int
    dropout: float
    attention_dropout: float
    norm_eps: float
    init_std: float
    settings: HeadSettings  # `settings.part(MySettings)` gives a head its own
    languages: tuple[str, ...]  # of the translations that it may be given
    embedding_width: int = 0
    max_segments: int = 0

    def linear(self, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
        """A new layer, initialised as the encoder's were."""
        layer = nn.Linear(inputs, outputs, bias)
        nn.init.normal_(layer.weight, std=self.init_std)
        if bias:
            nn.init.zeros_(layer.bias)
        return layer


class HeadOutput(NamedTuple):
    """L is the sum of each loss times its weight. The span loss is called `span`, and a weight left out is 1."""

    logits: Tensor  # [Tt, 2]: each target token as the start and as the end
    losses: Mapping[str, Tensor] = {}  # further terms, each [B]
    weights: Mapping[str, float] = {}
    details: Mapping[str, Tensor] = {}  # for `report_views`


class SegmentView(NamedTuple):
    probabilities: Tensor  # [segments, 2]: of holding the answer's start, and its end


class AttentionView(NamedTuple):
    title: str
    weights: Tensor  # [the window's tokens, keys]
    key_rows: Tensor  # [keys]: which of the batch's tokens they are


class Head(nn.Module):
    """`Head(config)(hidden, batch)` gives the logits or a `HeadOutput`. All that follows has a default."""

    settings_group: ClassVar[type[Group]] = Group  # its settings, which become flags and recipe keys
    reads_segments: ClassVar[bool] = False
    reads_translations: ClassVar[bool] = False  # then `hidden` has their windows too, after the targets
    default_scoring: ClassVar[Scoring] = "raw"
    loss_terms: ClassVar[tuple[str, ...]] = ()  # the names of its further losses, for the dashboard
    has_fixed_shapes: ClassVar[bool] = False  # it reads no value of a tensor, so a CUDA graph can replay it
    fuses_weights: ClassVar[bool] = True  # into two parameters in training. Turn it off to tie weights

    @classmethod
    def added_embeddings(cls, config: HeadConfig) -> dict[str, nn.Module]:
        """Modules by their stored names. Each maps a batch to [Tt, embedding_width], to add to the words."""
        return {}

    @classmethod
    def take_over(cls, name: str, fresh: Tensor, stored: Mapping[str, Tensor]) -> Tensor | None:
        """What the weight `name` starts from, given those of the earlier stage. None leaves it `fresh`."""
        earlier = stored.get(name)
        return earlier if earlier is not None and earlier.shape == fresh.shape else None

    def report_views(self, details: Mapping[str, Tensor], batch: Batch) -> list[SegmentView | AttentionView]:
        """What a report shows of a batch of one window."""
        return []


def boundary_loss(logits: Tensor, runs: Ragged, labels: Tensor) -> Tensor:
    """The mean of the start and end cross-entropies over each window's own rows: [rows, 2] and [B, 2] to [B].

    The labels may also be shares [rows, 2], as `batch.parts` has them for answers of several spans.
    """
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_probabilities = runs.pad(wide, -torch.inf).mT.log_softmax(-1)  # [B, 2, longest]
    if labels.is_floating_point():
        labelled = runs.unpad(log_probabilities.mT).masked_fill(labels == 0, 0)  # a head may give other rows -inf
        return runs.pad(labelled * labels).sum((1, 2)) * -0.5
    return log_probabilities.gather(2, labels[:, :, None]).sum((1, 2)) * -0.5
