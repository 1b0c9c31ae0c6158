"""The last write of a run. Once the steps are done, no fault in writing or scoring the model costs any of them."""

import resource
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from mrc_ds.modeling.builder import ModelFolder
from mrc_ds.modeling.frozen import frozen_weights
from mrc_ds.runs.folder import RunFolder
from mrc_ds.system.cache import cache_root
from mrc_ds.system.errors import Failure, check_format, first_line
from mrc_ds.system.files import read_stored_json, remove, write_json, written_aside
from mrc_ds.system.outputs import own_folder
from mrc_ds.training.checkpoints.store import TrainingState
from mrc_ds.training.objective import Objective

FINAL_FORMAT = 2  # as that of a checkpoint
_LARGEST_PIECE = 1 << 30
Write = Callable[[dict[str, Tensor]], None]


def _places(run: RunFolder, run_id: str) -> list[Path]:
    """The cache is often on another disk."""
    return [run.checkpoints / "final", cache_root() / "final" / run_id]


def trained_state(run: RunFolder, run_id: str) -> TrainingState | None:
    """The state of a run that has done its last step, if its weights are still at hand."""
    for place in _places(run, run_id):
        if (place / "state.json").exists():
            stored = read_stored_json(place / "state.json")
            check_format(stored.get("format_version"), FINAL_FORMAT, place)
            if len(list(place.glob("*.piece"))) == stored["pieces"] and (stored["pieces"] or run.model.exists()):
                return TrainingState.from_stored(stored["state"])
    return None


class FinalModel:
    """For rank 0."""

    def __init__(self, run: RunFolder, state: TrainingState) -> None:
        self.run, self.state, self.places = run, state, _places(run, state.wandb_id)

    def save(self, weights: dict[str, Tensor], write: Write) -> None:
        try:
            self._write(weights, write)
        except Failure as failure:
            raise Failure(f"{failure}\n{self._rescue(weights)}") from None

    def finish_and_save(
        self, objective: Objective, trained: dict[str, Tensor], start: ModelFolder, write: Write
    ) -> None:
        """With the frozen base read again, and the techniques' last changes and their own folders."""
        run, techniques, stored = self.run, objective.techniques, self.state.fingerprint
        weights = objective.finished(frozen_weights(start, objective.model, stored, run.path) | trained)
        if not any(technique.changes_saved_model() for technique in techniques):
            self.save(weights, write)
            return

        def write_all(weights: dict[str, Tensor]) -> None:
            write(weights)
            saved = ModelFolder.open(run.model, start.trust_remote_code)
            for technique in filter(lambda own: own.folder, techniques):
                with own_folder(run.path / str(technique.folder)) as folder:
                    technique.save(folder, weights, start, saved)

        try:
            self._write(weights, write_all)
        except Failure as failure:  # the last step has a checkpoint, so these weights need no rescue
            raise Failure(
                f"{failure}\nMake room or raise the limit, and run the same command. No step is lost."
            ) from None

    def restore(self, write: Write) -> None:
        """Writes the model from its rescued weights, if it is not there yet."""
        for place in self.places:
            if pieces := sorted(place.glob("*.piece")):
                self._write(safetensors.torch.load(b"".join(piece.read_bytes() for piece in pieces)), write)
                return

    def forget(self) -> None:
        for place in self.places:
            remove(place)

    def _write(self, weights: dict[str, Tensor], write: Write) -> None:
        try:
            write(weights)
        except Exception as error:  # safetensors and tokenizers raise kinds of their own for a full disk
            if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
                raise
            raise Failure(f"The model {self.run.model} could not be written: {first_line(error)}") from None
        with suppress(OSError):
            self._note(self.places[0], memoryview(b""))

    def _rescue(self, weights: dict[str, Tensor]) -> str:
        data = memoryview(safetensors.torch.save(weights))
        for place in self.places:
            with suppress(OSError):
                self._note(place, data)
                return f"Its weights are safe in {place}. Make room or raise the limit, and run the same command."
        return "Nor could its weights be kept in the cache. Make room, and the same command resumes from a checkpoint."

    def _note(self, place: Path, data: memoryview) -> None:
        """In pieces that fit under a limit on the size of a file."""
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        size = _LARGEST_PIECE if limit == resource.RLIM_INFINITY else max(min(limit, _LARGEST_PIECE), 1)
        starts = range(0, len(data), size)
        with written_aside(place) as aside:
            aside.mkdir()
            stored = {"format_version": FINAL_FORMAT, "state": self.state.stored(), "pieces": len(starts)}
            write_json(aside / "state.json", stored)
            for number, start in enumerate(starts):
                (aside / f"{number:09}.piece").write_bytes(data[start : start + size])
