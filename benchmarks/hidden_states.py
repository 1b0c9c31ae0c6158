"""Matching a teacher's hidden states, as a technique that does not ship.

It is here to measure what the product would gain from it. The model that --keep_layers has shortened runs whole beside
the student, and each kept layer learns to give what the last of the layers that it stands for gives:

    mrc-ds train --techniques benchmarks.hidden_states:HiddenStates --keep_layers 6 --head span --teacher …

It serves a packed encoder on one CPU, and a head that adds nothing to the embeddings.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mrc_ds.data.batches import Batch
from mrc_ds.modeling.builder import ModelFolder, load_encoder
from mrc_ds.modeling.model import Model, ModelOutput
from mrc_ds.settings.groups import Settings
from mrc_ds.settings.schema import Group, setting
from mrc_ds.system.hub import model_folder
from mrc_ds.training.techniques.contract import Technique, Tensors


@dataclass(frozen=True, kw_only=True)
class HiddenStateSettings(Group):
    hidden_weight: float = setting(20.0, "The weight of the loss on the hidden states.", above=0)


class HiddenStates(Technique):
    settings_group = HiddenStateSettings

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.whole = ModelFolder.open(model_folder(settings.model_name_or_path))
        self.kept = self.whole.to_train(settings).kept_layers
        self.states: dict[nn.Module, Tensor] = {}  # what each layer gave in the latest pass

    def change_model(self, model: Model) -> None:
        with torch.random.fork_rng():
            self.teacher = load_encoder(self.whole, torch.device("cpu"), torch.float32).eval()
        last_of_each = [number - 1 for number in self.kept[1:]] + [-1]
        theirs = list(self.teacher.get_submodule("layers").children())
        own = model.encoder.get_submodule("layers").children()
        self.pairs = [(layer, theirs[number]) for layer, number in zip(own, last_of_each, strict=True)]
        for pair in self.pairs:
            for layer in pair:
                layer.register_forward_hook(lambda layer, _, states: self.states.update({layer: states}))

    def losses(self, output: ModelOutput, batch: Batch) -> Tensors:
        """The mean squared error in each window, as a share of the variance of the teacher's tokens there."""
        with torch.no_grad():
            self.teacher(batch)
        sizes = batch.targets.offsets.diff().tolist()
        found, wanted = (torch.stack([self.states[layer] for layer in side]) for side in zip(*self.pairs, strict=True))
        errors = [
            ((own - theirs).square().mean((1, 2)) / theirs.var(1).mean(1)).mean()  # from [layers, tokens, h]
            for own, theirs in zip(found.split(sizes, 1), wanted.split(sizes, 1), strict=True)
        ]
        return {"hidden": self.settings.hidden_weight * torch.stack(errors)}
