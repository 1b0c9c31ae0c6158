"""Whether a command may go on with the run that its folder holds."""

import logging
import shlex
import tempfile
import time
from pathlib import Path
from typing import Any

from mrc_ds.runs.folder import RunFolder, Status
from mrc_ds.runs.ownership import Guard
from mrc_ds.settings.groups import Settings
from mrc_ds.system.errors import UserError
from mrc_ds.training.fingerprint import differences, fingerprint

log = logging.getLogger(__name__)

_LENGTHS = ("max_steps", "num_train_epochs")


def repair_status(run: RunFolder) -> Status | None:
    """The run's status. A damaged one is not needed to resume, and a finished run's is written again."""
    status = run.read_status()
    if status is None and run.has_begun():
        log.warning("%s is damaged, and is written again.", run.status)
        if (run.model / "README.md").exists():  # the model card comes last
            step = run.last_logged()["step"]
            run.write_status(status := Status("finished", fingerprint(Settings(**run.read_settings())), step, step))
    return status


def refuse_changes(run: RunFolder, before: dict[str, Any], now: dict[str, Any], finished: Status | None = None) -> None:
    changed = differences(before, now)
    if not changed:
        return
    only_length = not differences(before, {name: value for name, value in now.items() if name not in _LENGTHS})
    if finished and only_length and (more := _more_training(finished, now)):
        words = ["--config", str(run.settings), "--model_name_or_path", str(run.model), "--model_revision", "none"]
        command = shlex.join(["mrc-ds", "train", *words, *more, "--output_dir", f"{run.path}-more"])
        raise UserError(
            f"The run in {run.path} is finished, and its learning rate has run its course:\n  {changed[0]}\n"
            f"This goes on from its model, with a new schedule:\n  {command}"
        )
    raise UserError(
        f"{run.path} holds a run with other data or settings:\n  " + "\n  ".join(changed) + "\n"
        f"To go on with it, pass --config {run.settings}. To start another, choose another --output_dir."
    )


def _more_training(finished: Status, now: dict[str, Any]) -> list[str]:
    """The flags for what is asked beyond what has been done."""
    before = finished.fingerprint
    if now["max_steps"] is not None:
        return ["--max_steps", str(now["max_steps"] - finished.step)] if now["max_steps"] > finished.step else []
    epochs = now["num_train_epochs"] - (before["num_train_epochs"] if before["max_steps"] is None else 0)
    return ["--max_steps", "none", "--num_train_epochs", f"{epochs:g}"] if epochs > 0 else []


def set_aside(run: RunFolder, starting_model: str) -> None:
    """Moves a run out of its folder's way, so that another can start there and nothing is lost."""
    if not run.has_begun():
        return
    named = run.stored_choices().get("technique_folders", ())
    paths = [*(path for path in run.path.iterdir() if path.name in named), *run.own_paths()]
    Guard([starting_model]).spare_inputs(paths)
    with run.lock():
        (run.path / "superseded").mkdir(exist_ok=True)
        kept = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=run.path / "superseded"))
        for path in filter(Path.exists, paths):  # the status last, as it vouches for the rest
            path.rename(kept / path.name)
    log.info("Moved the earlier run to %s.", kept)
