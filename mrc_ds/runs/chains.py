"""A chain's folder: `chain.json` lists the stages, each of which is a run's folder beside it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.tables import score_cells, table
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import is_locked, locked, read_stored_json, write_json
from mrc_ds.system.progress import as_clock, listening

CHAIN_FORMAT = 1
# It rises whenever the settings of a shipped recipe change. A chain keeps to the edition under which it began.
RECIPES_EDITION = 2


class ChainFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = path / "chain.json"
        self._lock_file, self._progress = path / ".lock", path / ".progress"

    def lock(self) -> AbstractContextManager[None]:
        return locked(self._lock_file, busy=f"Another job is running the chain in {self.path}.")

    def write(self, recipe: str, stages: list[str], edition: int) -> None:
        write_json(self.index, {"format_version": CHAIN_FORMAT, "recipe": recipe, "stages": stages, "edition": edition})

    def edition(self) -> int:
        """Of the shipped recipes. The first was not noted, and holds only for a chain in which a stage has begun."""
        try:
            stored = read_stored_json(self.index)
            begun = any(RunFolder(self.path / name).has_begun() for name in stored["stages"])
            return int(stored.get("edition", 1 if begun else RECIPES_EDITION))
        except (UserError, LookupError, TypeError, ValueError):  # there is no chain here yet
            return RECIPES_EDITION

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
        rows, notes = [], []
        for run in self.runs():
            status, scores = run.read_status(), score_cells(run.read_metrics())
            if status is None:
                rows.append([run.path.name, "waiting", "-", *scores, "-"])
                continue
            state: str = status.state
            step, left = status.step, None
            if state == "running":
                state, logged = "running" if is_locked(run.lock_file) else "killed", run.last_logged()
                step, left = logged["step"], logged.get("seconds_left") if state == "running" else None
            if state == "failed":
                notes.append(f"{run.path.name}: {status.cause}")
            rows.append(
                [run.path.name, state, f"{step} / {status.total_steps}", *scores, as_clock(left) if left else "-"]
            )
        if is_locked(self._lock_file):
            with suppress(FileNotFoundError):  # there is a note only while such work runs
                notes.append(self._progress.read_text("utf-8"))
        return "\n".join([table(["stage", "state", "step", "EM", "F1", "time left"], rows), *notes])
