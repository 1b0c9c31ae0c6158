"""FGM, the fast gradient method (Miyato, Dai and Goodfellow 2017, "Adversarial Training Methods for Semi-Supervised
Text Classification").

Each batch is read twice: as it is, and with its word embeddings pushed in the direction that raises the loss most.

    r = ε · g / ‖g‖, where g is the loss's gradient for a window's word embeddings        L = ½ · (L(x) + L(x + r))

    mrc-ds train --adversarial_epsilon 0.5 …

As in the paper, each window has its own norm, so the result depends neither on the ranks nor on the size of a pass.
Unlike there, the embeddings are not normalised first, as that would spoil a pretrained encoder.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from mrc_ds.data.batches import Batch
from mrc_ds.modeling.model import Model
from mrc_ds.settings.schema import Group, setting
from mrc_ds.training.techniques.contract import Technique


@dataclass(frozen=True, kw_only=True)
class AdversarialSettings(Group):
    """Adversarial training"""

    adversarial_epsilon: float | None = setting(
        None, "Also train on word embeddings that FGM has pushed this far in each window. It doubles the work.", above=0
    )


class Adversarial(Technique):
    settings_group = AdversarialSettings
    switch = "adversarial_epsilon", 0.5
    passes_per_batch = 2

    def passes(self, model: Model, batch: Batch) -> Iterator[Batch]:
        windows = batch.windows
        probe = torch.zeros(windows.rows, model.encoder.embedding_width, device=batch.ids.device, requires_grad=True)
        yield batch.pushed(probe)

        assert probe.grad is not None
        gradient = probe.grad.nan_to_num(0, 0, 0)  # fp16 may have overflowed. Its loss scale cancels below
        norms = windows.pad(gradient.square().sum(1)).sum(1).sqrt().clamp(min=1e-20)  # [windows]
        yield batch.pushed(self.settings.adversarial_epsilon * gradient / norms[windows.slots // windows.longest, None])
