"""`fit`: starts a run, resumes it, or says that it is finished."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mrc_ds.runs.folder import RunFolder, Status
from mrc_ds.settings.groups import Settings
from mrc_ds.system import ranks, signals
from mrc_ds.system.errors import Interrupted, UserError, first_line
from mrc_ds.system.files import remove
from mrc_ds.system.logs import show_logs
from mrc_ds.training.checkpoints import Checkpoints, TrainingState
from mrc_ds.training.ds_config import load_zero
from mrc_ds.training.faults import explained
from mrc_ds.training.fingerprint import differences, fingerprint
from mrc_ds.training.planning import resolve, warn_of_waste
from mrc_ds.training.tracking import ChainPlace
from mrc_ds.training.trainer import Trainer

log = logging.getLogger(__name__)


def fit(settings: Settings, *, chain: ChainPlace | None = None) -> dict[str, Any]:
    """Trains a reader into `settings.output_dir`, and returns the main validation set's metrics.

    Under a launcher, every rank calls this and gets the same result.
    """
    show_logs()
    settings = resolve(settings)
    zero = load_zero(settings)
    run = RunFolder(Path(settings.output_dir))
    with signals.deferred(), explained():
        ranks.join(settings.ddp_timeout)
        current = ranks.on_main(lambda: fingerprint(settings))
        with ranks.held_by_main(run.lock):
            status = ranks.on_main(lambda: _status_of(run))
            if status and status.state == "finished":
                _refuse_changes(run, status.fingerprint, current)
                log.info("The run in %s is finished.", run.path)
                return run.read_metrics()
            checkpoint = Checkpoints(run.checkpoints).newest()
            if checkpoint:
                _refuse_changes(run, checkpoint.state.fingerprint, current)
                state = checkpoint.state
            else:  # nothing to lose, so changed settings simply start the run again
                same_run = status and not differences(status.fingerprint, current) and status.wandb_id
                state = TrainingState(current, same_run or _new_wandb_id(chain))
            warn_of_waste(settings)
            trainer = Trainer(settings, zero, run, state)
            with _recorded(run, state, trainer.total_steps):
                trainer.train(checkpoint, chain)
            if not settings.keep_checkpoints:
                ranks.on_main(lambda: remove(run.checkpoints))
            return ranks.on_main(run.read_metrics)


def _new_wandb_id(chain: ChainPlace | None) -> str:
    return (not chain and os.environ.get("WANDB_RUN_ID")) or secrets.token_hex(6)  # a sweep's agent sets it


def _status_of(run: RunFolder) -> Status | None:
    status = run.read_status()
    if status is None and not run.settings.exists():
        ours = (run.model, run.checkpoints, run.predictions, run.metrics, run.log)
        if taken := [path.name for path in ours if path.exists()]:
            raise UserError(
                f"{run.path} is not a run's folder, yet has {', '.join(taken)}. Choose another --output_dir."
            )
    return status


def _refuse_changes(run: RunFolder, before: dict[str, Any], now: dict[str, Any]) -> None:
    if changed := differences(before, now):
        raise UserError(
            f"{run.path} holds a run with other data or settings:\n  " + "\n  ".join(changed) + "\n"
            f"To go on with it, pass --config {run.settings}. To start another, choose another --output_dir."
        )


@contextmanager
def _recorded(run: RunFolder, state: TrainingState, total_steps: int) -> Iterator[None]:
    """Keeps `status.json` true."""

    def write(word: Any, cause: str | None = None) -> None:
        run.write_status(Status(word, state.fingerprint, state.step, total_steps, state.wandb_id, cause))

    ranks.on_main(lambda: write("running"))
    try:
        with explained():
            yield
    except BaseException as error:
        stopped = isinstance(error, Interrupted | KeyboardInterrupt)
        if ranks.is_main():
            with suppress(OSError):  # a full disk must not hide the cause
                write("stopped" if stopped else "failed", first_line(error))
        if isinstance(error, Interrupted):
            ranks.gather(None)  # a launcher kills the other ranks as soon as one exits
        raise
    ranks.on_main(lambda: write("finished"))
