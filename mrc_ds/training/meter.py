"""Turns the steps since the last logged one into a line of `log.jsonl`. Only this reads values from the GPU."""

import logging
import math
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mrc_ds.runs import keys
from mrc_ds.runs.folder import RunFolder, append_row
from mrc_ds.system import ranks
from mrc_ds.system.progress import Pace, as_clock
from mrc_ds.training.data import Step
from mrc_ds.training.objective import Losses
from mrc_ds.training.tracking import Tracker
from mrc_ds.training.zero.engine import Engine

log = logging.getLogger(__name__)


def peak_memory_gib(device: torch.device) -> float:
    """The GPU's, or without one the process's."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class Meter:
    def __init__(
        self, engine: Engine, run: RunFolder, tracker: Tracker, total_steps: int, steps_per_epoch: int
    ) -> None:
        self.engine, self.run, self.tracker = engine, run, tracker
        self.total_steps, self.steps_per_epoch = total_steps, steps_per_epoch
        self._tokens = self._windows = 0
        self._since = time.perf_counter()
        self._pace: Pace | None = None

    def count(self, step: Step) -> None:
        self._pace = self._pace or Pace(self.total_steps, step.number)  # a job's first step is far slower than the rest
        self._tokens += step.tokens
        self._windows += step.windows

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Evaluating and saving do not count against the speed."""
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def write(self, step: int, losses: Losses, learning_rate: float) -> None:
        engine = self.engine
        mine = torch.stack(list(losses.values())).tolist(), self._tokens, peak_memory_gib(engine.device)
        parts, tokens, memory = zip(*ranks.gather(mine), strict=True)
        seconds, self._since = time.perf_counter() - self._since, time.perf_counter()
        means = dict(zip(losses, map(sum, zip(*parts, strict=True)), strict=True))
        row: dict[str, Any] = {
            **{name: mean if math.isfinite(mean) else None for name, mean in means.items()},
            "learning_rate": learning_rate,
            "grad_norm": engine.grad_norm,
            "loss_scale": engine.loss_scale,
            "skipped_steps": engine.skipped_steps,
            "epoch": step / self.steps_per_epoch,
            "tokens_per_second": sum(tokens) / seconds,
            "windows_per_second": self._windows / seconds,
            "memory_gib": max(memory),
        }
        self._tokens = self._windows = 0
        if ranks.is_main():
            left = self._pace.seconds_left(step) if self._pace else None
            append_row(self.run.log, {"step": step, **row, "seconds_left": left})
            self.tracker.log(step, {keys.train(name): value for name, value in row.items()})
            log.info(
                "Step %d of %d: loss %.4f, learning rate %.2e, %.0f tokens/s%s%s.",
                *(step, self.total_steps, means["loss"], learning_rate, row["tokens_per_second"]),
                f", {engine.skipped_steps} steps skipped" if engine.skipped_steps else "",
                f", about {as_clock(left)} left" if left else "",
            )
