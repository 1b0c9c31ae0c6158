"""The rule for every output: never replace an input, and short of --overwrite, nothing that mrc-ds did not write.

A file is ours if `.digests.json` beside it lists it with the digest that it has now. So one that has been edited is the
user's. This is checked before the work, together with whether the output can be written, and again when the work is
put in its place.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mrc_ds.runs import migrations
from mrc_ds.runs.folder import DIGESTS, RunFolder
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import (
    file_digest,
    keep_mode,
    put_in_place,
    read_stored_json,
    real,
    require_writable,
    write_json,
)
from mrc_ds.system.outputs import free_name, scratch_for

DIGESTS_FORMAT = 1


def _digests(folder: Path, key: str = "files") -> dict[str, str]:
    """By file name. Under `replaced` are those of the files that were about to go when the list was last written."""
    try:
        stored = read_stored_json(folder / DIGESTS)
        check_format(stored["format_version"], DIGESTS_FORMAT, folder / DIGESTS)
        return dict(stored[key])
    except (UserError, LookupError, TypeError, ValueError):  # a list that cannot be read vouches for nothing
        return {}


def is_ours(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    listed = {_digests(path.parent, key).get(path.name) for key in ("files", "replaced")} - {None}
    return file_digest(path) in listed if listed else migrations.bears_a_mark(path)


class Guard:
    def __init__(self, inputs: Iterable[str | Path | None] = (), overwrite: bool = False) -> None:
        """`inputs` are the files and folders that a command reads. Names that are no paths do no harm."""
        self.inputs = [Path(path) for path in inputs if path and os.path.exists(path)]
        self.overwrite = overwrite

    def spare_inputs(self, outputs: Iterable[Path]) -> None:
        """An output may not be an input, hold one, or be a file at the top of a model folder that is read."""
        for output in filter(os.path.lexists, outputs):
            for read in self.inputs:
                places = [*Path(os.path.abspath(read)).parents, *read.resolve().parents, read]
                is_model = (read / "config.json").is_file()
                places += [file for file in read.iterdir() if _is_model_file(file)] if is_model else []
                if output.exists() and any(map(output.samefile, places)):
                    relation = "is also" if output.samefile(read) else "holds" if output.is_dir() else "belongs to"
                    raise UserError(f"{output} {relation} the input {read}, which would be lost. Write somewhere else.")

    def check(self, outputs: Iterable[Path], may_go: Callable[[Path], bool] = is_ours) -> None:
        """Call it before the work. `outputs` is all that the command may write, replace or delete."""
        outputs = list(dict.fromkeys(outputs))
        self.spare_inputs(outputs)
        for path in outputs:
            require_writable(path)
        present = filter(os.path.exists, outputs)
        if not self.overwrite and (foreign := [str(path) for path in present if not may_go(path)]):
            them, edited = ("them", "they were") if len(foreign) > 1 else ("it", "it was")
            raise UserError(
                f"{', '.join(foreign)} would be lost, and mrc-ds did not write {them}, or {edited} edited since. "
                f"Write somewhere else, or pass --overwrite."
            )

    def check_files(self, outputs: Sequence[Path], may_go: Callable[[Path], bool] = is_ours) -> None:
        """The same for outputs that are files, for which not even --overwrite replaces a folder."""
        for folder in filter(os.path.isdir, outputs):
            raise UserError(f"{folder} is a folder, where a file is to be written. Write somewhere else.")
        self.check(outputs, may_go)

    @contextmanager
    def replacing(self, *outputs: Path, may_go: Callable[[Path], bool] = is_ours) -> Iterator[Path]:
        """For files in one folder. The block writes the first into a scratch folder, at the path that it is given, and
        any others beside it. One that it does not write is deleted.

        If the user has made or edited any of them meanwhile, those stay, and the new ones are kept beside them.
        """
        folder = outputs[0].parent
        with scratch_for(real(folder) / outputs[0].name, named=outputs[0]) as scratch:
            yield scratch / outputs[0].name
            try:
                self.check_files(outputs, may_go)
            except UserError as error:
                kept = scratch.rename(free_name(real(folder) / "results", "new"))
                raise UserError(f"{error} The new results are in {kept}.") from None
            fresh = {place: new for place in outputs if (new := scratch / place.name).exists()}
            digests = {name: digest for name, digest in _digests(folder).items() if (folder / name).exists()}
            replaced = {place.name: file_digest(place) for place in outputs if is_ours(place)}
            digests |= {place.name: file_digest(new) for place, new in fresh.items()}
            write_json(folder / DIGESTS, {"format_version": DIGESTS_FORMAT, "files": digests, "replaced": replaced})
            for place, new in fresh.items():
                keep_mode(place, new)
            for place in reversed(outputs):  # so that a kill never leaves old and new files together
                if list(fresh) != [place]:
                    real(place).unlink(missing_ok=True)
            for place, new in fresh.items():
                put_in_place(new, place)

    def write_text(self, path: Path, text: str) -> None:
        with self.replacing(path) as new:
            new.write_text(text, encoding="utf-8")


def _is_model_file(path: Path) -> bool:
    return path.suffix in (".safetensors", ".bin", ".model") or path.name.startswith(("config", "tokenizer", "vocab"))


def check_run(run: RunFolder, further_sets: Iterable[str], guard: Guard, config_file: str | None = None) -> None:
    """A run that has begun owns its records. The settings may come from its own run.yaml, which it writes again."""
    begun, status = run.has_begun(), run.read_status()
    finished = status is not None and status.state == "finished"
    records = [run.status, run.settings, run.log, run.evaluations, run.speedups, run.trained_on, run.checkpoints]
    results = [file for folder in (run, *map(run.further, further_sets)) for file in folder.result_files()]
    unlisted = [run.skipped] if migrations.is_earlier_run(run.stored_choices()) and not run.digests.exists() else []

    def may_go(path: Path) -> bool:
        if finished:  # it writes nothing more, so its user may edit what they like
            return True
        if path in (run.model, run.checkpoints) and path.is_dir() and not any(path.iterdir()):
            return True  # such as a link to another disk, made beforehand
        # What a user puts into model/ is moved aside when the model is written, and not lost.
        return begun and (path in (*records, run.model, *unlisted) or is_ours(path))

    Guard([config_file]).spare_inputs(path for path in records if not (begun and path == run.settings))
    guard.check([*records, run.model, *results], may_go)
