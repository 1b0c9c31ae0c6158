"""DeepSpeed's checkpoints, written aside and renamed, verified before use, and loadable on any number of ranks."""

import logging
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from safetensors.torch import load_file, save_file

from mrc_ds.outputs.lookup import SHIPPED_OUTPUTS
from mrc_ds.runs.folder import CHECKPOINT_STATE
from mrc_ds.settings.groups import ABILITIES
from mrc_ds.system import ranks
from mrc_ds.system.errors import Failure, UserError, check_format, first_line
from mrc_ds.system.files import (
    file_digest,
    flush_to_disk,
    is_leftover,
    read_stored_json,
    real,
    remove,
    value_digest,
    write_json,
    written_aside,
)
from mrc_ds.training.techniques.contract import Technique
from mrc_ds.training.zero.engine import Engine
from mrc_ds.training.zero.files import parameter_names, pickles_in, refuse_code, to_universal

log = logging.getLogger(__name__)

CHECKPOINT_FORMAT = 2  # which adds the model's spec
_TECHNIQUES = "techniques.safetensors"  # their state, if any has one
_ASIDE = ".partial"
Name = TypeVar("Name", str, Path)


@dataclass
class TrainingState:
    """What a run knows besides DeepSpeed's part. The step alone fixes the place in the data."""

    fingerprint: dict[str, Any]
    wandb_id: str
    step: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    evaluated_step: int = 0
    best_step: int | None = None
    best_score: float | None = None
    spec: dict[str, Any] | None = None  # the stored `ModelSpec`, so that a checkpoint can answer without the data

    def stored(self) -> dict[str, Any]:
        """The format calls the best score `best_f1`, whichever metric it is."""
        return {"best_f1" if name == "best_score" else name: value for name, value in asdict(self).items()}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "TrainingState":
        return cls(**{"best_score" if name == "best_f1" else name: value for name, value in stored.items()})


@dataclass
class Checkpoint:
    path: Path
    state: TrainingState
    ranks: int
    files: dict[str, str] = field(default_factory=dict)  # each file's digest

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        stored = read_stored_json(path / CHECKPOINT_STATE)
        if not isinstance(stored, dict) or stored.pop("digest", None) != value_digest(stored):
            raise UserError(f"{path / CHECKPOINT_STATE} has changed since it was written.")
        return cls(path, TrainingState.from_stored(stored["state"]), stored["ranks"], stored["files"])

    def write(self) -> None:
        stored = {"format_version": CHECKPOINT_FORMAT, "state": self.state.stored(), "ranks": self.ranks}
        stored["files"] = self.files
        write_json(self.path / CHECKPOINT_STATE, stored | {"digest": value_digest(stored)})

    def abilities(self) -> dict[str, bool]:
        """What its model can answer besides one span. Without a spec, that is told by its layers and fingerprint."""
        if spec := self.state.spec:
            return {name: spec.get(name, False) for name in ABILITIES.values()}
        names, noted = parameter_names(self.path), self.state.fingerprint
        found = {switch: f"{output.layer_name}.weight" in names for switch, output in SHIPPED_OUTPUTS.items()}
        return found | ({"abstains": noted["abstains"]} if "abstains" in noted else {})

    def restore(self, techniques: Sequence[Technique]) -> None:
        """Gives each its state back."""
        stored = load_file(self.path / _TECHNIQUES) if _TECHNIQUES in self.files else {}
        for number, technique in enumerate(techniques):
            prefix = f"{number}."
            technique.load_state({key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)})


def _write_techniques(folder: Path, techniques: Sequence[Technique]) -> None:
    states = {
        f"{number}.{key}": value.detach().to("cpu", copy=True).contiguous()
        for number, technique in enumerate(techniques)
        for key, value in technique.state().items()
    }
    if states:
        with written_aside(folder / _TECHNIQUES) as aside:
            save_file(states, aside)


def _my_share(names: list[Name]) -> list[Name]:
    return sorted(names)[ranks.rank() :: ranks.size()]


class Checkpoints:
    """All ranks must call each method together, unless it says otherwise."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.folder, self.trust_remote_code = folder, trust_remote_code

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def remove_all(self) -> None:
        """On one rank. What a user has put into the folder stays."""
        for path in self.folder.glob("*"):
            if re.fullmatch(r"(damaged-)?step-\d+", path.name) or is_leftover(path):
                remove(path)
        with suppress(OSError):
            self.folder.rmdir()

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones are set aside, with a warning."""
        for step in ranks.on_main(self.steps):
            if checkpoint := self.verified(step):
                return checkpoint
        return None

    def verified(self, step: int) -> Checkpoint | None:
        """None if it is damaged. One that is whole but would run code is refused, and stays where it is."""
        path = self.path(step)

        def check_version() -> None:
            try:
                version = read_stored_json(path / CHECKPOINT_STATE)["format_version"]
            except (UserError, KeyError, TypeError):
                return  # damaged, which the next check reports
            check_format(version, CHECKPOINT_FORMAT, path)

        def check_files() -> None:
            for name in _my_share(list(checkpoint.files)):
                if not (path / name).is_file() or file_digest(path / name) != checkpoint.files[name]:
                    raise UserError(f"{name} is missing or has changed since it was written.")

        def set_aside() -> None:
            remove(path.with_name(f"damaged-{path.name}"))
            if path.exists():
                path.rename(path.with_name(f"damaged-{path.name}"))

        ranks.on_main(check_version)
        try:
            checkpoint = ranks.on_main(lambda: Checkpoint.read(path))
            ranks.on_all(check_files)
        except UserError as damage:
            log.warning("The checkpoint %s is damaged, and is passed over: %s", path, damage)
            ranks.on_main(set_aside)
            return None
        if not self.trust_remote_code:  # whoever can change a pickle can change its digest too
            pickles = ranks.on_main(lambda: pickles_in(path))
            ranks.on_all(lambda: refuse_code(_my_share(pickles)))
        return checkpoint

    def save(self, engine: Engine, state: TrainingState, keep: int) -> None:
        final, aside = self.path(state.step), self.folder / _ASIDE
        if ranks.on_main(final.exists):  # the same weights: only an evaluation has happened since

            def update() -> None:
                saved = Checkpoint.read(final)
                Checkpoint(final, state, saved.ranks, saved.files).write()

            ranks.on_main(update, may_take_long=False)
            return
        written = aside / final.name

        def make_room() -> None:
            real(self.folder).mkdir(parents=True, exist_ok=True)  # it may be a link to a scratch folder not yet made
            remove(aside)

        ranks.on_main(make_room)
        try:
            engine.save(aside, final.name)
            if ranks.is_main():
                _write_techniques(written, engine.objective.techniques)
        except (OSError, RuntimeError) as error:
            if not isinstance(error, OSError) and not re.search("file|write|unexpected pos|iostream", str(error)):
                raise
            free = shutil.disk_usage(self.folder).free / 2**30
            remove(aside)
            raise Failure(
                f"The checkpoint {final} could not be written, with {free:.1f} GiB free: {first_line(error)}\n"
                "If the disk or the quota is full, make room and run the same command. Earlier checkpoints are whole."
            ) from None
        names = ranks.on_main(lambda: [str(file.relative_to(written)) for file in written.rglob("*") if file.is_file()])

        def seal() -> dict[str, str]:
            for name in _my_share(names):
                flush_to_disk(written / name)
            return {name: file_digest(written / name) for name in _my_share(names)}

        digests = {name: digest for share in ranks.on_all(seal, may_take_long=False) for name, digest in share.items()}

        def publish() -> None:
            Checkpoint(written, state, ranks.size(), digests).write()
            written.rename(final)
            for step in self.steps()[keep:]:
                if step != state.best_step:
                    remove(self.path(step))
            remove(aside)

        ranks.on_main(publish, may_take_long=False)
        log.info("Saved %s.", final)

    def load(self, engine: Engine, checkpoint: Checkpoint) -> None:
        state, path = checkpoint.state, checkpoint.path
        universal = checkpoint.ranks != ranks.size() and engine.zero.stage > 0
        if universal:
            log.info("Converting %s from %d ranks to %d.", path, checkpoint.ranks, ranks.size())
            path = self.folder / _ASIDE / "universal"
            ranks.on_main(lambda: to_universal(checkpoint.path, path))
        applied = state.step - state.skipped_steps
        engine.load(
            path.parent, path.name, universal=universal, applied_steps=applied, skipped_steps=state.skipped_steps
        )
        checkpoint.restore(engine.objective.techniques)
        ranks.gather(None)
        ranks.on_main(lambda: remove(self.folder / _ASIDE))
