"""The one way from windows to a batch, and from a batch to a loss. The engine, the graphs and the trial all take it."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from mrc_ds.data.batches import Batch
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.model import Model
from mrc_ds.system.errors import UserError
from mrc_ds.training.techniques.contract import Technique

log = logging.getLogger(__name__)

Losses = dict[str, Tensor]  # `loss`, and each of its terms as `loss_NAME`, summed over the windows


def windows_to_train(techniques: Sequence[Technique], windows: list[Window]) -> list[Window]:
    """Given those that the data has for one pass."""
    for technique in techniques:
        windows = technique.windows(windows)
    return windows


class Objective(NamedTuple):
    """A model, and the techniques with which it is trained."""

    model: Model
    techniques: Sequence[Technique] = ()

    def pack(self, windows: Sequence[Window]) -> Batch:
        inputs = {name: rows for technique in self.techniques for name, rows in technique.inputs(windows).items()}
        return self.model.pack(windows)._replace(inputs=inputs)

    @property
    def passes_per_batch(self) -> int:
        return math.prod(technique.passes_per_batch for technique in self.techniques)

    def passes(self, batch: Batch) -> Iterator[Batch]:
        """Run each forward and backward before asking for the next. A later technique gets each of an earlier one's."""
        if not self.techniques:
            yield batch
            return
        first, *rest = self.techniques
        count = 0
        for own in first.passes(self.model, batch):
            if (count := count + 1) > first.passes_per_batch:
                break
            yield from self._replace(techniques=rest).passes(own)
        if count != first.passes_per_batch:
            raise UserError(f"{type(first).__name__}.passes must yield {first.passes_per_batch}, its passes_per_batch.")

    def losses(self, batch: Batch) -> Losses:
        output = self.model(batch)
        weights = batch.weights * batch.labelled
        for technique in self.techniques:
            if (own := technique.label_weights(batch)) is not None:
                weights = weights * own
        sums = {name: (term * weights).sum() for name, term in output.terms.items()}
        for technique in self.techniques:
            for name, term in technique.losses(output, batch).items():
                if name in sums:
                    raise UserError(f"{type(technique).__name__} adds the loss {name}, which the run has already.")
                is_no_filler = batch.weights + batch.translation_weights > 0
                sums[name] = (term * is_no_filler).sum()
        first, *rest = (total * output.weights.get(name, 1.0) for name, total in sums.items())
        return {"loss": sum(rest, first), **{f"loss_{name}": total.detach() for name, total in sums.items()}}

    def finished(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The trained weights as they are saved: those that a model with no techniques has."""
        # Those that have changed the model come last, so that an average of the adapters is taken before their merge.
        for technique in sorted(self.techniques, key=lambda own: type(own).change_model is not Technique.change_model):
            weights = technique.finish(weights)
        if left_out := sorted(self.model.added_weights & weights.keys()):
            log.info(
                "The saved model leaves out %d weights that techniques added, such as %s.", len(left_out), left_out[0]
            )
        return {name: weight.contiguous() for name, weight in weights.items() if name not in left_out}
