"""What every head is given and gives back, whether it is ours or a user's."""

import importlib
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mrc_ds.data.batches import Ragged
from mrc_ds.settings.groups import HeadSettings
from mrc_ds.system.errors import UserError


class HeadConfig(NamedTuple):
    """A head's one constructor argument: the encoder's shape, and the run's settings."""

    width: int
    heads: int
    dropout: float
    attention_dropout: float
    norm_eps: float
    init_std: float
    settings: HeadSettings
    languages: tuple[str, ...]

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
    details: Mapping[str, Tensor] = {}  # for reports


def boundary_loss(logits: Tensor, runs: Ragged, labels: Tensor) -> Tensor:
    """The mean of the start and end cross-entropies over each window's own rows: [rows, 2] and [B, 2] to [B]."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_probabilities = runs.pad(wide, -torch.inf).mT.log_softmax(-1)  # [B, 2, longest]
    return log_probabilities.gather(2, labels[:, :, None]).sum((1, 2)) * -0.5


def import_head(path: str) -> type[nn.Module]:
    """`package.module:Class`, from an installed package or the current folder."""
    module, _, name = path.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        head = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"The head {path} cannot be imported: {error}.") from None
    if not (isinstance(head, type) and issubclass(head, nn.Module)):
        raise UserError(f"The head {path} is not a subclass of torch.nn.Module.")
    return head
