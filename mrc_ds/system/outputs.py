"""Outputs that are made aside, and take their place only once they are whole."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from mrc_ds.system.errors import UserError
from mrc_ds.system.files import (
    aside_of,
    file_digest,
    flush_to_disk,
    is_leftover,
    real,
    remove,
    require_writable,
    writing_to,
    written_aside,
)

log = logging.getLogger(__name__)


@contextmanager
def scratch_for(path: Path, named: Path | None = None) -> Iterator[Path]:
    """A hidden folder beside `path`, and so on its disk, that ends with the block. Those that killed processes of
    this machine have left are cleared away. An error calls it `named`."""
    scratch = aside_of(path, "-scratch")
    start, _, end = scratch.name.rpartition(str(os.getpid()))
    with writing_to(named or path):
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


@contextmanager
def own_folder(path: Path) -> Iterator[Path]:
    """A new folder for `path`. Whatever else stands there by now may be the user's, and is moved aside."""
    with written_aside(path) as aside:
        aside.mkdir()
        yield aside
        if path.is_file() or ((there := _contents(path)) and there != _contents(aside)):
            kept = real(path).rename(free_name(real(path), "yours"))
            log.warning("%s held other files, which are now in %s.", path, kept)


def _contents(folder: Path) -> dict[Path, str]:
    return {file.relative_to(folder): file_digest(file) for file in folder.rglob("*") if file.is_file()}
