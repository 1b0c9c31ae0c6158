"""A chain's folder: `chain.json` lists the stages, each of which is a run's folder beside it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from mrc_ds.runs import migrations
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.tables import score_cells, table
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import is_locked, locked, read_stored_json, write_json
from mrc_ds.system.progress import as_clock, listening

CHAIN_FORMAT = 1


class ChainFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = path / "chain.json"
        self._lock_file, self._progress = path / ".lock", path / ".progress"

    def lock(self) -> AbstractContextManager[None]:
        return locked(self._lock_file, busy=f"Another job is running the chain in {self.path}.")

    def write(self, recipe: str, stages: list[str], shipped: dict[str, Any]) -> None:
        write_json(self.index, {"format_version": CHAIN_FORMAT, "recipe": recipe, "stages": stages, "shipped": shipped})

    def shipped_recipes(self) -> dict[str, Any] | None:
        """Those that its recipe was read from, by their names, as they were then. None if there is no chain here."""
        try:
            stored = read_stored_json(self.index)
            check_format(stored["format_version"], CHAIN_FORMAT, self.index)
            begun = any(RunFolder(self.path / name).has_begun() for name in stored["stages"])
            return dict(stored["shipped"]) if "shipped" in stored else migrations.recipes_of_chain(stored, begun)
        except (UserError, LookupError, TypeError, ValueError):
            return None

    def runs(self) -> list[RunFolder]:
        """Its stages in order. A folder that holds a single run gives that one."""
        if not self.index.exists():
            run = RunFolder(self.path)
            if not run.status.exists() and not run.predictions.exists():
                raise UserError(f"{self.path} holds no run and no chain.")
            return [run]
        stored = read_stored_json(self.index)
        check_format(stored.get("format_version"), CHAIN_FORMAT, self.index)
        return [RunFolder(self.path / name) for name in stored["stages"]]

    @contextmanager
    def noting_progress(self, part: str) -> Iterator[None]:
        """For `status`, while the lock is held. `part` says what the work in the block belongs to."""

        def note(line: str | None) -> None:
            if not ranks.is_main():
                return
            with suppress(OSError):  # the work matters more than the note
                self._progress.write_text(f"{part}. {line}", "utf-8") if line else self._progress.unlink()

        note(None)  # a killed job's
        with listening(note):
            yield

    def status_table(self) -> str:
        runs = self.runs()
        metrics, (states, causes) = [run.read_metrics() for run in runs], zip(*map(_state_of, runs), strict=True)
        header = ["stage", "state", "step", "EM", "F1", "time left"]
        rows = [
            [run.path.name, state, step, *score_cells(own), left]
            for run, (state, step, left), own in zip(runs, states, metrics, strict=True)
        ]
        notes = list(filter(None, causes))
        notes += [
            f"{run.path.name}: {own[key]} of the scored questions were {words}."
            for run, own in zip(runs, metrics, strict=True)
            for key, words in (("seen_in_training", "also in the training data"), ("model_labelled", "model-labelled"))
            if key in own
        ]
        if compared := [own for own in metrics if "without_translations" in own]:
            header += ["F1 without translations", "they gave (95 % interval)"]
            rows = [row + _worth_cells(own) for row, own in zip(rows, metrics, strict=True)]
            if any(own.get("tuned_on_this_set") for own in compared):
                notes.append("The gates were fitted on the questions that are scored, which flatters a small set.")
        if is_locked(self._lock_file):
            with suppress(FileNotFoundError):  # there is a note only while such work runs
                notes.append(self._progress.read_text("utf-8"))
        return "\n".join([table(header, rows), *notes])


def _state_of(run: RunFolder) -> tuple[tuple[str, str, str], str | None]:
    """Its state, its step and its time left, and the cause if it has failed."""
    status = run.read_status()
    if status is None:
        return ("waiting", "-", "-"), None
    state: str = status.state
    step, left = status.step, None
    if state == "running":
        state, logged = "running" if is_locked(run.lock_file) else "killed", run.last_logged()
        step, left = logged["step"], logged.get("seconds_left") if state == "running" else None
    cause = f"{run.path.name}: {status.cause}" if state == "failed" else None
    return (state, f"{step} / {status.total_steps}", as_clock(left) if left else "-"), cause


def _worth_cells(metrics: dict[str, Any]) -> list[str]:
    if not (alone := metrics.get("without_translations")):
        return ["-", "-"]
    interval = " ({:+.2f} to {:+.2f})".format(*alone["gain_interval_95"]["f1"]) if alone["gain_interval_95"] else ""
    return [f"{alone['f1']:.2f}", f"{metrics['f1'] - alone['f1']:+.2f}{interval}"]
