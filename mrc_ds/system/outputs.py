"""The rule for every output: never replace an input, and short of --overwrite, nothing that mrc-ds did not write."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mrc_ds.system.cache import cache_root
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import file_digest, flush_to_disk, value_digest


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
        """`outputs` is all that the command may replace or delete. `is_ours` knows our files by their content."""
        present = list(filter(os.path.lexists, dict.fromkeys(outputs)))
        self.spare_inputs(present)
        if not self.overwrite and (foreign := [str(path) for path in present if not _recognised(path, is_ours)]):
            them = "them" if len(foreign) > 1 else "it"
            raise UserError(
                f"{', '.join(foreign)} would be lost, and mrc-ds did not write {them}. "
                f"Write somewhere else, or pass --overwrite."
            )

    @contextmanager
    def replacing(self, *outputs: Path, is_ours: Callable[[Path], bool] = lambda path: False) -> Iterator[Path]:
        """For files in one folder that bear no mark of ours, such as a CSV. The block writes the first into a scratch
        folder, at the path that it is given, and any others beside it. One that it does not write is deleted.

        Such a file is ours if the cache has a receipt for it, or if it has the very bytes that would replace it.
        """
        self.spare_inputs(outputs)
        outputs[0].parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{outputs[0].name}.", outputs[0].parent) as scratch:
            yield Path(scratch, outputs[0].name)
            fresh = {path: new for path in outputs if (new := Path(scratch, path.name)).exists()}

            def is_known(path: Path) -> bool:
                unchanged = path in fresh and file_digest(path) == file_digest(fresh[path])
                return unchanged or _receipt(path).exists() or is_ours(path)

            self.check(outputs, is_known)
            for path in outputs:
                if path not in fresh:
                    path.unlink(missing_ok=True)
                    continue
                flush_to_disk(fresh[path])
                fresh[path].replace(path)
                with suppress(OSError):  # a cache that cannot be written only means that --overwrite may be asked for
                    _receipt(path).parent.mkdir(parents=True, exist_ok=True)
                    _receipt(path).touch()


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Choose another --output_dir.")


def _is_model_file(path: Path) -> bool:
    return path.suffix in (".safetensors", ".bin", ".model") or path.name.startswith(("config", "tokenizer", "vocab"))


def _recognised(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    try:
        return is_ours(path)
    except (UserError, OSError, ValueError, LookupError, TypeError):  # whatever cannot be read as ours is not
        return False


def _receipt(path: Path) -> Path:
    """It holds for this place and content alone, so a file that the user has edited is theirs."""
    return cache_root() / "receipts" / value_digest([str(path.resolve()), file_digest(path)])


def starts_with(path: Path, start: str) -> bool:
    with path.open("rb") as file:
        return file.read(len(start.encode())) == start.encode()
