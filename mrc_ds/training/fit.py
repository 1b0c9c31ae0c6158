"""`fit`: starts a run, resumes it, or says that it is finished."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mrc_ds.modeling.trust import check_run_code
from mrc_ds.runs import migrations
from mrc_ds.runs.folder import RunFolder, Status
from mrc_ds.runs.settings_file import is_runs_own
from mrc_ds.settings.groups import Settings
from mrc_ds.system import ranks
from mrc_ds.system.errors import Interrupted, first_line
from mrc_ds.system.logs import show_logs
from mrc_ds.training.checkpoints.final_model import FinalModel, trained_state
from mrc_ds.training.checkpoints.resume import refuse_changes, repair_status
from mrc_ds.training.checkpoints.store import Checkpoints, TrainingState
from mrc_ds.training.defaults import with_model_defaults
from mrc_ds.training.faults import explained, watching_nccl
from mrc_ds.training.fingerprint import differences, fingerprint
from mrc_ds.training.plan import check_run_folder, prefers_bf16, resolve, warn_of_waste
from mrc_ds.training.tracking import ChainPlace
from mrc_ds.training.trainer import Trainer
from mrc_ds.training.zero.backend import restoring_torch
from mrc_ds.training.zero.config import load_zero

log = logging.getLogger(__name__)


@contextmanager
def _keeping_environment() -> Iterator[None]:
    """DeepSpeed, gloo and W&B are steered by variables, which must not reach the caller or its children.

    Where `LOCAL_RANK` is set, for one, the `Trainer` of transformers takes itself for a rank of a launched job.
    """
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@_keeping_environment()
def fit(settings: Settings, *, chain: ChainPlace | None = None, config_file: str | None = None) -> dict[str, Any]:
    """Trains a reader into `settings.output_dir`, and returns the main validation set's metrics.

    Under a launcher, every rank calls this and gets the same result. `config_file` is where the settings came from,
    so that it is not replaced.
    """
    show_logs()
    if config_file and is_runs_own(Path(config_file)) and not settings.trust_remote_code:
        check_run_code(settings, RunFolder(Path(config_file).parent))
    given, settings = (
        settings,
        resolve(settings),
    )  # most mistakes show before the model is fetched
    run = RunFolder(Path(settings.output_dir))
    load_zero(settings, begun=run.has_begun())
    with restoring_torch(), ExitStack() as job, explained():
        ranks.join(settings.ddp_timeout)
        ranks.on_main(lambda: check_run_folder(settings, config_file))
        settings = resolve(ranks.on_main(lambda: with_model_defaults(given)))
        if given.precision is None and ranks.on_main(lambda: prefers_bf16(settings)):
            settings = replace(settings, precision="bf16")
        zero = load_zero(settings, begun=run.has_begun())
        current = ranks.on_main(lambda: fingerprint(settings))
        with ranks.held_by_main(run.lock):
            status = ranks.on_main(lambda: repair_status(run))
            if status and status.state == "finished":
                refuse_changes(run, status.fingerprint, current, finished=status)
                log.info("The run in %s is finished.", run.path)
                return run.read_metrics()
            trained = ranks.on_main(lambda: trained_state(run, status.wandb_id or "") if status else None)
            checkpoint = None if trained else Checkpoints(run.checkpoints, settings.trust_remote_code).newest()
            if state := trained or (checkpoint and checkpoint.state):
                refuse_changes(run, state.fingerprint, current)
                if migrations.is_earlier_run(state.fingerprint):
                    log.warning("An earlier release began this run. It goes on from there, under today's rules.")
            else:  # nothing to lose, so changed settings simply start the run again
                same_run = status and not differences(status.fingerprint, current) and status.wandb_id
                state = TrainingState(current, same_run or _new_wandb_id(chain))
            warn_of_waste(settings)
            trainer = Trainer(settings, zero, run, state, checkpoint, resumes=bool(trained or checkpoint))
            with _recorded(run, state, trainer.total_steps):
                trainer.train(checkpoint, trained is not None, chain, job)
            ranks.on_main(FinalModel(run, state).forget)
            if not settings.keep_checkpoints:
                ranks.on_main(Checkpoints(run.checkpoints).remove_all)
            return ranks.on_main(run.read_metrics)


def _new_wandb_id(chain: ChainPlace | None) -> str:
    return (not chain and os.environ.get("WANDB_RUN_ID")) or secrets.token_hex(6)  # a sweep's agent sets it


@contextmanager
def _recorded(run: RunFolder, state: TrainingState, total_steps: int) -> Iterator[None]:
    """Keeps `status.json` true."""

    def write(word: Any, cause: str | None = None) -> None:
        run.write_status(Status(word, state.fingerprint, state.step, total_steps, state.wandb_id, cause))

    def write_end(error: BaseException) -> None:
        stopped = isinstance(error, Interrupted | KeyboardInterrupt)
        if ranks.is_main():
            with suppress(OSError):  # a full disk must not hide the cause
                write("stopped" if stopped else "failed", first_line(error))

    ranks.on_main(lambda: write("running"), may_take_long=False)
    try:
        with explained(), watching_nccl(write_end):
            yield
    except BaseException as error:
        write_end(error)
        if isinstance(error, Interrupted):
            ranks.gather(None)  # a launcher kills the other ranks as soon as one exits
        raise
    ranks.on_main(lambda: write("finished"), may_take_long=False)
