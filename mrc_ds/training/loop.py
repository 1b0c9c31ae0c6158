"""The training loop."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from tqdm import tqdm

from mrc_ds.settings.groups import Settings
from mrc_ds.system import ranks, signals
from mrc_ds.system.errors import Failure, Interrupted
from mrc_ds.system.logs import bars_shown
from mrc_ds.training.checkpoints import Checkpoints, TrainingState
from mrc_ds.training.engine import Engine, diverged_advice
from mrc_ds.training.evaluation import Evaluator
from mrc_ds.training.feeding import Step
from mrc_ds.training.meter import Meter

MAX_SKIPPED_IN_A_ROW = 40  # more than it takes the fp16 loss scale to fall from 2**32 to its floor


def seed_torch(*key: int) -> None:
    """Seeds only the generators that we draw from, which is cheaper than `torch.manual_seed`."""
    seed = int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0] >> np.uint64(1))
    torch.default_generator.manual_seed(seed)
    if ranks.device().type == "cuda":
        torch.cuda.manual_seed(seed)


@dataclass
class Loop:
    settings: Settings
    state: TrainingState
    engine: Engine
    checkpoints: Checkpoints
    evaluator: Evaluator
    meter: Meter

    def __post_init__(self) -> None:
        self._saved_at = time.monotonic()

    def run(self, steps: Iterable[Step]) -> None:
        settings, state, engine, total = self.settings, self.state, self.engine, self.meter.total_steps
        self.validate_if_due()  # a signal may have cut the last one short
        for step in tqdm(steps, "training", total, initial=state.step, leave=False, disable=not bars_shown()):
            seed_torch(settings.seed, step.number, ranks.rank())  # for dropout
            learning_rate = engine.learning_rate
            losses = engine.step(step.batches, step.windows)
            state.step, state.skipped_steps = step.number, engine.skipped_steps
            state.skipped_in_a_row = 0 if engine.step_applied else state.skipped_in_a_row + 1

            self.meter.count(step)
            if step.number % settings.logging_steps == 0 or step.number in (1, total):
                self.meter.write(step.number, losses, learning_rate)
            if state.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, total):
                raise Failure(
                    f"The gradients have not been finite for {state.skipped_in_a_row} steps. "
                    f"{diverged_advice(settings.precision)}"
                )

            unsaved_seconds = time.monotonic() - self._saved_at
            signum, overdue = ranks.largest(signals.received(), int(unsaved_seconds > 60 * settings.save_minutes))
            if signum:
                raise Interrupted(signum)
            with self.meter.paused():
                improved = self.validate_if_due()
                if not improved and (overdue or (settings.save_steps and step.number % settings.save_steps == 0)):
                    self.save()

    def validate_if_due(self) -> bool:
        """True if this gave the best model so far, which is then saved."""
        settings, state = self.settings, self.state
        keeps_best = settings.load_best_model_at_end
        interval = settings.eval_steps or (self.meter.steps_per_epoch if keeps_best else None)
        last = state.step == self.meter.total_steps  # the final evaluation comes next anyway
        if (
            not interval
            or state.evaluated_step == state.step
            or not (keeps_best if last else state.step % interval == 0)
        ):
            return False
        f1, state.evaluated_step = self.evaluator.validate(state.step), state.step
        if not keeps_best or (state.best_f1 is not None and f1 <= state.best_f1):
            return False
        state.best_step, state.best_f1 = state.step, f1
        self.save()
        return True

    def save(self) -> None:
        self.checkpoints.save(self.engine, self.state, self.settings.save_total_limit)
        self._saved_at = time.monotonic()
