"""An exponential moving average of the weights, which is scored and saved in their place.

It evens out the noise of the last steps:

    mrc-ds train --ema_decay 0.999 …

After n steps with the decay d, the weights of step k count in proportion to d^(n − k), and the shares add up to 1. So
the average holds nothing of the untrained head, however short the run. Only rank 0 keeps it, in fp32.
"""

from dataclasses import dataclass

import torch

from mrc_ds.settings.groups import Settings
from mrc_ds.settings.schema import Group, setting
from mrc_ds.system import ranks
from mrc_ds.training.techniques.contract import Technique, Tensors, Weights

_STEPS = "steps averaged"  # in the state, beside the weights


@dataclass(frozen=True, kw_only=True)
class AverageSettings(Group):
    """Averaging the weights"""

    ema_decay: float | None = setting(
        None, "Validate and save a moving average of the weights. 0.999 spans about 1,000 steps.", above=0, below=1
    )


class WeightAverage(Technique):
    settings_group = AverageSettings
    switch = "ema_decay", 0.999
    can_be_replayed = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.average: Tensors = {}
        self.steps = 0

    def after_step(self, step: int, weights: Weights) -> None:
        self.steps += 1
        share = (1 - self.settings.ema_decay) / (1 - self.settings.ema_decay**self.steps)
        for name, weight in weights(as_read=True).items():
            average = self.average[name] if name in self.average else torch.zeros_like(weight, dtype=torch.float32)
            self.average[name] = average.to(weight.device).lerp_(weight.float(), share)

    def state(self) -> Tensors:
        return self.average | {_STEPS: torch.tensor(self.steps)}

    def load_state(self, state: Tensors) -> None:
        self.steps = int(state.pop(_STEPS))
        self.average = state if ranks.is_main() else {}

    def weights_to_validate(self) -> Tensors:
        return self.average

    def finish(self, weights: Tensors) -> Tensors:
        return weights | {name: average.cpu() for name, average in self.average.items()}
