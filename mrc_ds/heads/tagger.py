"""Answers of several spans, by tagging each token (after Li et al. 2022, "MultiSpanQA").

One linear layer says of each passage token whether it begins a part of the answer, lies inside one, or lies outside.
It reads the encoder's output beside whichever head the model has, and is added when the training data has such answers:

    mrc-ds train --train_file MultiSpanQA/train.json …
    mrc-ds train --train_file side_effects.csv --several_answers …

`data/windows/tags.py` makes its labels, and `scoring/parts.py` turns its logits into parts.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mrc_ds.data.batches import Ragged
from mrc_ds.data.windows.tags import IGNORED

_USUAL_SHARES = (0.94, 0.015, 0.045)  # of a passage's tokens that lie outside, begin a part, and lie inside one
# Adam moves a weight by about the learning rate in a step, and that rate is chosen for a pretrained encoder. With a
# few hundred questions, the run would end before a new layer had moved. The gain lets this one learn so much faster.
_GAIN = 16


class Tagger(nn.Linear):
    """It starts by giving each tag its usual share, so no step is spent on learning that most tokens lie outside."""

    def __init__(self, width: int) -> None:
        super().__init__(width, len(_USUAL_SHARES))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.zero_()
        self.bias.copy_(torch.tensor(_USUAL_SHARES).log() / _GAIN)

    def forward(self, tokens: Tensor) -> Tensor:
        return _GAIN * super().forward(tokens)  # [Tt, h] to [Tt, 3]


def tag_loss(logits: Tensor, windows: Ragged, tags: Tensor) -> Tensor:
    """The mean cross-entropy over each window's labelled tokens: [Tt, 3] and [Tt] to [B]."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = functional.cross_entropy(wide, tags, ignore_index=IGNORED, reduction="none")
    return windows.pad(losses).sum(1) / windows.pad(tags != IGNORED).sum(1).clamp(min=1)
