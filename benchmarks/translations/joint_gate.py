"""A technique that trains the gate together with the model, to compare with fitting it afterwards.

Half of a window's loss is taken through the gate. The gate's numbers are saved in the run's `gate/numbers.json`. It
knows only BERT's windows, one language, and translations that have labels.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mrc_ds.data.batches import Batch
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.carried_answers import answer_chances
from mrc_ds.modeling.model import Model, ModelOutput
from mrc_ds.ops.alignment import Alignment
from mrc_ds.outputs.gate import UNFITTED
from mrc_ds.runs.logits import evidence_of
from mrc_ds.system.files import write_json
from mrc_ds.training.techniques.contract import Technique, Tensors

START = torch.tensor(UNFITTED.numbers())
SCALE = 200  # so that at the encoder's learning rate, the gate can move by about 1 in a short run


class JointGate(Technique):
    loss_terms = ("gated",)
    folder = "gate"

    def change_model(self, model: Model) -> None:
        model.gate = self.gate = nn.Embedding(1, len(START), _weight=torch.zeros(1, len(START)))
        encoder: Any = model.encoder
        encoder.layers[encoder.middle_layer - 1].register_forward_hook(self._keep_middle)

    def _keep_middle(self, layer: nn.Module, inputs: Any, states: Tensor) -> None:
        self.middle = states.detach()

    def inputs(self, windows: Sequence[Window]) -> Tensors:
        """For each window, the place of its translation's own window in the batch, or -1."""
        places = {window.ids.tobytes(): place for place, window in enumerate(windows) if window.language}
        sources = [places.get(window.sources[0].ids.tobytes(), -1) if window.sources else -1 for window in windows]
        return {"source": torch.tensor(sources)}

    def label_weights(self, batch: Batch) -> Tensor:
        return torch.where(batch.inputs["source"] >= 0, 0.5, 1.0)

    def losses(self, output: ModelOutput, batch: Batch) -> Tensors:
        numbers, offsets = START + SCALE * self.gate.weight[0].float(), batch.windows.offsets.tolist()

        def passage(window: int) -> slice:
            last = offsets[window + 1] - 1  # the separator
            return slice(last + 1 - int(batch.types[offsets[window] : last + 1].sum()), last)

        losses = []
        for window, source in enumerate(batch.inputs["source"].tolist()):
            if source < 0:
                losses.append(0 * numbers.sum())
                continue
            own, other = passage(window), passage(source)
            chances = answer_chances(output.logits[other].detach().float(), -torch.inf)
            evidence = evidence_of(Alignment(self.middle[own], self.middle[other]).carried(chances).numpy())
            gated = numbers[0] * output.logits[own].float() + torch.from_numpy(evidence).float() @ numbers[1:].view(
                -1, 2
            )
            losses.append(
                0.5 * functional.cross_entropy(gated.T, batch.span_labels[window] + offsets[window] - own.start)
            )
        return {"gated": torch.stack(losses)}

    def finish(self, weights: Tensors) -> Tensors:
        self.numbers = (START + SCALE * weights["gate.weight"][0]).tolist()
        return weights

    def save(self, folder: Path, *_: Any) -> None:
        write_json(folder / "numbers.json", self.numbers)
