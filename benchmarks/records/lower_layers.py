"""Freezing the embeddings and the lowest layers, as a technique that does not ship.

    mrc-ds train --techniques benchmarks.records.lower_layers:FrozenLowerLayers --frozen_layers 4 --esp_spe false …

The backward pass then stops above them, which saves two thirds of their cost. SPE lies below them, and would bring half
of that back. It serves a packed encoder.
"""

from dataclasses import dataclass

from mrc_ds.encoders.contract import PackedEncoder
from mrc_ds.modeling.model import Model
from mrc_ds.settings.schema import Group, setting
from mrc_ds.training.techniques.contract import Technique


@dataclass(frozen=True, kw_only=True)
class FrozenLayerSettings(Group):
    frozen_layers: int = setting(4, "So many layers are frozen, from the bottom.", at_least=0)


class FrozenLowerLayers(Technique):
    settings_group = FrozenLayerSettings

    def change_model(self, model: Model) -> None:
        encoder = model.encoder
        assert isinstance(encoder, PackedEncoder)
        for part in (encoder.words, encoder.embeddings, encoder.layers[: self.settings.frozen_layers]):
            part.requires_grad_(False)
