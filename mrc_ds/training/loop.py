"""The training loop."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from tqdm import tqdm

from mrc_ds.settings.groups import Settings
from mrc_ds.system import ranks, signals
from mrc_ds.system.errors import Failure, Interrupted
from mrc_ds.system.logs import bars_shown
from mrc_ds.training.checkpoints.store import Checkpoints, TrainingState
from mrc_ds.training.data import Step
from mrc_ds.training.evaluation import Evaluator
from mrc_ds.training.meter import Meter
from mrc_ds.training.zero.engine import Engine, diverged_advice

log = logging.getLogger(__name__)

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
        if self.out_of_patience():
            return
        for step in tqdm(steps, "training", total, initial=state.step, leave=False, disable=not bars_shown()):
            seed_torch(settings.seed, step.number, ranks.rank())  # for dropout
            learning_rate = engine.learning_rate
            losses = engine.step(step.batches, step.windows)
            state.step, state.skipped_steps = step.number, engine.skipped_steps
            state.skipped_in_a_row = 0 if engine.step_applied else state.skipped_in_a_row + 1
            if engine.step_applied:
                for technique in engine.objective.techniques:
                    technique.after_step(step.number, engine.weights)

            self.meter.count(step)
            if step.number % settings.logging_steps == 0 or step.number in (1, total):
                self.meter.write(step.number, losses, learning_rate)
            if state.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, total):
                self._diverged()

            unsaved_seconds = time.monotonic() - self._saved_at
            signum, overdue = ranks.largest(signals.received(), int(unsaved_seconds > 60 * settings.save_minutes))
            if signum:
                raise Interrupted(signum)
            with self.meter.paused():
                saved = self.validate_if_due()
                if self.out_of_patience():
                    return
                if not saved and (overdue or self._is_due(settings.save_steps, settings.save_epochs)):
                    self.save()
        if state.skipped_in_a_row > total / 2 and not settings.load_best_model_at_end:
            self._diverged()

    def _diverged(self) -> NoReturn:
        advice = diverged_advice(self.settings.precision)
        raise Failure(f"The gradients have not been finite for {self.state.skipped_in_a_row} steps. {advice}")

    def _is_due(self, steps: int | None, epochs: int | None) -> bool:
        intervals = filter(None, [steps, epochs and epochs * self.meter.steps_per_epoch])
        return any(self.state.step % interval == 0 for interval in intervals)

    def validate_if_due(self) -> bool:
        """True if this gave the best model so far and that is kept, so that it has been saved."""
        settings, state = self.settings, self.state
        by_default = 1 if settings.tracks_best and not settings.eval_steps else None
        due = self._is_due(settings.eval_steps, settings.eval_epochs or by_default)
        if state.step == self.meter.total_steps:  # the final evaluation comes next anyway
            due = settings.load_best_model_at_end
        if not due or state.evaluated_step == state.step:
            return False
        score, state.evaluated_step = self.evaluator.validate(state.step), state.step
        if not settings.tracks_best or (state.best_score is not None and score <= state.best_score):
            return False
        state.best_step, state.best_score = state.step, score
        if settings.load_best_model_at_end:
            self.save()
        return settings.load_best_model_at_end

    def out_of_patience(self) -> bool:
        patience, state = self.settings.early_stopping_patience, self.state
        if not patience or state.best_step is None or state.evaluated_step != state.step:
            return False
        if (since := self.evaluator.validations_after(state.best_step)) < patience:
            return False
        log.info("Stopping early: %d validations have not beaten that of step %d.", since, state.best_step)
        return True

    @contextmanager
    def saving_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            self.save()
            raise

    def save(self) -> None:
        self.checkpoints.save(self.engine, self.state, self.settings.save_total_limit)
        self._saved_at = time.monotonic()
