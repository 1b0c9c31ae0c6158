"""What a run's folder holds, and its small files: status, settings and logs."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from mrc_ds.runs.settings_file import SETTINGS_FORMAT, read_settings_file
from mrc_ds.settings.groups import Settings
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import (
    json_line,
    locked,
    read_journal,
    read_stored_json,
    write_json,
    write_json_lines,
    write_text,
)
from mrc_ds.system.values import UNNAMED

RUN_FORMAT = 1
CHECKPOINT_STATE = "state.json"
DIGESTS = ".digests.json"  # of the files that mrc-ds has written into a folder, by which an edit shows


class ResultFolder:
    """The predictions for one set of questions."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.predictions = path / "predictions.json"
        self.nbest = path / "nbest.jsonl"
        self.logits = path / "logits.safetensors"
        self.questions = path / "questions.jsonl"
        self.metrics = path / "metrics.json"
        self.skipped = path / "skipped.jsonl"
        self.digests = path / DIGESTS

    def result_files(self) -> list[Path]:
        """In the order in which they are written."""
        return [self.logits, self.questions, self.nbest, self.predictions, self.skipped, self.metrics]

    def read_metrics(self) -> dict[str, Any]:
        return read_stored_json(self.metrics) if self.metrics.exists() else {}


@dataclass
class Status:
    state: Literal["running", "stopped", "failed", "finished"]
    fingerprint: dict[str, Any]
    step: int = 0
    total_steps: int = 0
    wandb_id: str | None = None
    cause: str | None = None
    format_version: int = field(default=RUN_FORMAT)


class RunFolder(ResultFolder):
    """A run keeps the results of its main validation set at its top."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.settings = path / "run.yaml"
        self.status = path / "status.json"
        self.log = path / "log.jsonl"
        self.evaluations = path / "evaluations.jsonl"
        self.speedups = path / "speedups.json"
        self.trained_on = path / ".trained_on.safetensors"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.lock_file = path / ".lock"

    def own_paths(self) -> list[Path]:
        """All that a run writes at its top, with the status last."""
        records = self.log, self.evaluations, self.speedups, self.trained_on, self.settings, self.status
        return [*self.result_files(), self.digests, self.path / "eval", self.model, self.checkpoints, *records]

    def further(self, name: str) -> ResultFolder:
        return ResultFolder(self.path / "eval" / name)

    def result_folders(self) -> dict[str, ResultFolder]:
        """By the name of each set, the main one first."""
        named = self.read_settings().get("validation_file") if self.settings.exists() else None
        further = {path.name: ResultFolder(path) for path in sorted(self.path.glob("eval/*"))}
        return {next(iter(named or [UNNAMED])): self, **further}

    def lock(self) -> AbstractContextManager[None]:
        return locked(self.lock_file, busy=f"Another job is writing to {self.path}. Wait, or choose another folder.")

    def read_status(self) -> Status | None:
        """None if there is none, or if it is damaged or someone else's."""
        try:
            stored = read_stored_json(self.status)
        except UserError:
            return None
        if not isinstance(stored, dict) or "format_version" not in stored:
            return None
        check_format(stored.get("format_version"), RUN_FORMAT, self.status)
        return Status(**stored)

    def stored_choices(self) -> dict[str, Any]:
        """The settings that the run began with, as it stored them. Empty if there is no run."""
        if status := self.read_status():
            return status.fingerprint
        return yaml.safe_load(self.settings.read_bytes()) if self.has_begun() else {}

    def has_work(self) -> bool:
        """Whether there is anything to go on from. A run without may start again, with other settings."""
        status = self.read_status()
        return any(self.checkpoints.glob("step-*")) or bool(status and (status.step or status.state == "finished"))

    def has_begun(self) -> bool:
        """A run writes its status before all else. If a crash has damaged that, run.yaml speaks for it."""
        has_settings = self.settings.is_file() and self.settings.read_bytes().startswith(b"format_version: ")
        return (self.status.exists() and has_settings) or self.read_status() is not None

    def write_status(self, status: Status) -> None:
        write_json(self.status, asdict(status))

    def read_settings(self) -> dict[str, Any]:
        return read_settings_file(self.settings)

    def write_settings(self, settings: Settings) -> None:
        values = {
            "format_version": SETTINGS_FORMAT,
            **settings.values(),
            "overwrite": False,
        }  # leave to replace is not handed on
        write_text(self.settings, yaml.safe_dump(values, allow_unicode=True, sort_keys=False))

    def last_logged(self) -> dict[str, Any]:
        return max(read_journal(self.log), key=lambda row: row["step"], default={"step": 0})

    def cut_logs(self, step: int, evaluated_step: int) -> None:
        """Forgets what came after a checkpoint, so that no step stands twice once the run goes on from there."""
        for path, last in ((self.log, step), (self.evaluations, evaluated_step)):
            if path.exists():
                rows = read_journal(path) if last else []  # at the start, --overwrite may have let in any file
                write_json_lines(path, [row for row in rows if row["step"] <= last])


def is_checkpoint(path: Path) -> bool:
    return (path / CHECKPOINT_STATE).is_file() and not (path / "config.json").exists()


def append_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json_line(row))
