"""The rule for every output: never replace an input, and short of --overwrite, nothing that mrc-ds did not write.

A file of ours that has been edited counts as the user's. All this is checked before the work, together with whether the
output can be written, and again when the work is put in its place.
"""

import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mrc_ds.system.cache import cache_root
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import (
    aside_of,
    file_digest,
    flush_to_disk,
    is_leftover,
    put_in_place,
    real,
    remove,
    require_writable,
    value_digest,
    write_text,
    writing_to,
)

log = logging.getLogger(__name__)

_SEAL = re.compile(r"<!-- mrc-ds digest (\w+) -->\n?")


class Guard:
    def __init__(self, inputs: Iterable[str | Path | None], overwrite: bool = False) -> None:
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

    def check(self, outputs: Iterable[Path], is_ours: Callable[[Path], bool] = lambda path: False) -> None:
        """Call it before the work. `outputs` is all that the command may write, replace or delete, and `is_ours` knows
        our files by their content."""
        outputs = list(dict.fromkeys(outputs))
        self.spare_inputs(outputs)
        for path in outputs:
            require_writable(path)
        self.spare_foreign(outputs, is_ours)

    def check_files(self, outputs: Iterable[Path], is_ours: Callable[[Path], bool] = lambda path: False) -> None:
        """The same for outputs that are files, for which not even --overwrite replaces a folder."""
        outputs = list(outputs)
        for folder in filter(os.path.isdir, outputs):
            raise UserError(f"{folder} is a folder, where a file is to be written. Write somewhere else.")
        self.check(outputs, is_ours)

    def spare_foreign(self, outputs: Iterable[Path], is_ours: Callable[[Path], bool]) -> None:
        present = filter(os.path.exists, outputs)
        if not self.overwrite and (foreign := [str(path) for path in present if not _recognised(path, is_ours)]):
            them, edited = ("them", "they were") if len(foreign) > 1 else ("it", "it was")
            raise UserError(
                f"{', '.join(foreign)} would be lost, and mrc-ds did not write {them}, or {edited} edited since. "
                f"Write somewhere else, or pass --overwrite."
            )

    @contextmanager
    def replacing(self, *outputs: Path, is_ours: Callable[[Path], bool] = lambda path: False) -> Iterator[Path]:
        """For files in one folder that bear no mark of ours, such as a CSV. The block writes the first into a scratch
        folder, at the path that it is given, and any others beside it. One that it does not write is deleted.

        Such a file is ours if the cache has a receipt for it, or if it has the very bytes that would replace it.
        """
        self.check_files(outputs, lambda path: True)  # whose they are can be told only beside the new ones
        with scratch_for(outputs[0]) as scratch:
            yield scratch / outputs[0].name
            fresh = {path: new for path in outputs if (new := scratch / path.name).exists()}

            def is_known(path: Path) -> bool:
                unchanged = path in fresh and file_digest(path) == file_digest(fresh[path])
                return unchanged or has_receipt(path) or is_ours(path)

            self.spare_foreign(outputs, is_known)
            for path in outputs:
                if path not in fresh:
                    real(path).unlink(missing_ok=True)
                    continue
                put_in_place(fresh[path], path)
                with suppress(OSError):  # a cache that cannot be written only means that --overwrite may be asked for
                    _receipt(path).parent.mkdir(parents=True, exist_ok=True)
                    _receipt(path).touch()


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A hidden folder beside `path`, and so on its disk, that ends with the block. Those that killed processes of
    this machine have left are cleared away."""
    scratch = aside_of(real(path), "-scratch")
    start, _, end = scratch.name.rpartition(str(os.getpid()))
    with writing_to(path):
        scratch.parent.mkdir(parents=True, exist_ok=True)
        for other in scratch.parent.glob(".*.partial"):
            pid = other.name.removeprefix(start).removesuffix(end)
            if other == scratch or (pid.isdigit() and not psutil.pid_exists(int(pid))):
                remove(other)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            remove(scratch)


def require_empty(folder: Path) -> None:
    """Call it before the work for a `new_folder`."""
    if folder.exists() and not (folder.is_dir() and all(map(is_leftover, folder.iterdir()))):
        raise UserError(f"{folder} is not empty. Choose another --output_dir.")
    require_writable(folder / "config.json")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a free path, at which the block makes a model's folder. The path's parent is scratch room for the block.

    A folder that is there already stays, with any files that have appeared in it, as it may be a link's target, a mount
    or someone's working directory. If one of them has the name of one of ours, the work is kept beside them.
    """
    target = real(folder)
    with writing_to(folder), scratch_for(target / "model" if target.is_dir() else target) as scratch:
        yield (new := scratch / "model")
        flush_to_disk(new)
        if not os.path.lexists(target):
            new.rename(target)
            return
        files = sorted(new.iterdir(), key=lambda file: file.name == "config.json")  # without it, no half is a model
        taken = [folder / file.name for file in files if os.path.lexists(target / file.name)]
        if taken or not target.is_dir():
            kept = new.rename(free_name(target / "model" if target.is_dir() else target, "new"))
            names = ", ".join(map(str, taken or [folder]))
            raise UserError(f"{names} appeared meanwhile, and would be lost. The finished model is in {kept}.")
        for file in files:
            file.rename(target / file.name)


def free_name(beside: Path, label: str) -> Path:
    """For what must not be lost: a name such as `a.LABEL-3f9c21.json`."""
    return beside.with_name(f"{beside.stem}.{label}-{secrets.token_hex(3)}{beside.suffix}")


def keep_copy(path: Path, reason: str) -> None:
    """For a file that is about to be replaced, where nothing can tell whether its user would miss it."""
    kept = shutil.copy(path, free_name(real(path), "earlier"))
    log.warning("The %s that was there %s. A copy is kept as %s.", path, reason, kept)


def write_sealed(path: Path, text: str) -> None:
    """Writes HTML or Markdown with a last comment that holds its digest, by which any machine can tell an edit."""
    if path.is_file() and is_sealed(path) is None:  # as an earlier release's has not
        keep_copy(path, "has no digest, so it may hold edits")
    write_text(path, f"{text}<!-- mrc-ds digest {value_digest(text)} -->\n")


def is_sealed(path: Path) -> bool | None:
    """Whether the text is still as `write_sealed` wrote it. None if it has no seal."""
    text = path.read_bytes().decode(errors="replace")
    seal = _SEAL.search(text, max(text.rfind("<!-- mrc-ds digest "), 0))
    return seal and seal.end() == len(text) and seal[1] == value_digest(text[: seal.start()])


def _is_model_file(path: Path) -> bool:
    return path.suffix in (".safetensors", ".bin", ".model") or path.name.startswith(("config", "tokenizer", "vocab"))


def _recognised(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    try:
        return is_ours(path)
    except (UserError, OSError, ValueError, LookupError, TypeError):  # whatever cannot be read as ours is not
        return False


def has_receipt(path: Path) -> bool:
    """Whether `Guard.replacing` put this very file here. Long work asks before it starts, so as not to be in vain."""
    return _receipt(path).exists()


def _receipt(path: Path) -> Path:
    """It holds for this place and content alone, so a file that the user has edited is theirs."""
    return cache_root() / "receipts" / value_digest([str(path.resolve()), file_digest(path)])


def starts_with(path: Path, start: str) -> bool:
    with path.open("rb") as file:
        return file.read(len(start.encode())) == start.encode()
