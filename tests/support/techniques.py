"""A user's technique that uses every hook which the manual's example does not."""

import torch
from torch import nn

from mrc_ds.training.techniques.contract import Technique


class Shifted(nn.Module):
    """A frozen linear layer, plus a matrix that trains."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.shift = nn.Parameter(torch.zeros(base.out_features, base.in_features))

    def forward(self, rows):
        return self.base(rows) + rows @ self.shift.T


class Adapters(Technique):
    """Freezes the encoder, adapts one layer of each block, and also learns the length of each question."""

    can_be_replayed = True

    def prepare(self, read_examples):
        self.lengths = [len(example.question) / 10 for example in read_examples()]

    def change_model(self, model):
        model.encoder.requires_grad_(False)
        for layer in model.encoder.layers:
            layer.rest.up = Shifted(layer.rest.up)
        model.length = self.length = nn.Linear(model.encoder.embedding_width, 1)

    def inputs(self, windows):
        return {"length": torch.tensor([self.lengths[window.example] for window in windows])}

    def losses(self, output, batch):
        guesses = self.length(output.hidden.index_select(0, batch.targets.offsets[:-1]))[:, 0]
        return {"length": (guesses.float() - batch.inputs["length"]).square()}

    def finish(self, weights):
        for name in [name for name in weights if name.endswith(".shift")]:
            weights[f"encoder.layer.{name.split('.')[2]}.intermediate.dense.weight"] += weights.pop(name)
        return weights


class NewSpanLayer(Technique):
    def change_model(self, model):
        model.head.span = nn.Linear(model.encoder.embedding_width, 2)


class LeavesATensorOnTheHost(Technique):
    def label_weights(self, batch):
        return torch.ones(len(batch.weights))


class WaitsInItsPass(Technique):
    can_be_replayed = True  # which is untrue

    def label_weights(self, batch):
        return batch.weights / max(batch.weights.max().item(), 1)


class Miscounting(Technique):
    passes_per_batch = 2


class LeastEntropy(Technique):
    learns_without_labels = True

    def losses(self, output, batch):
        chances = batch.targets.pad(output.logits.float(), -1e4).softmax(1)
        return {"entropy": -(chances * chances.clamp(min=1e-9).log()).sum((1, 2)) * (1 - batch.labelled)}
