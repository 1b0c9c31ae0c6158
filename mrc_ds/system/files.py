"""Writes that a kill cannot leave half done, locks that a kill releases, and digests."""

import errno
import fcntl
import json
import logging
import os
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from mrc_ds.system.errors import UserError

log = logging.getLogger(__name__)


def _aside(path: Path, purpose: str = "") -> Path:
    return path.with_name(f".{path.name}.{socket.gethostname()}-{os.getpid()}{purpose}.partial")


def is_leftover(path: Path) -> bool:
    """What a process left that was killed while it wrote or deleted."""
    return path.name.startswith(".") and path.name.endswith(".partial")


def remove(path: Path) -> None:
    """A folder first loses its name, so that a kill leaves no half of it there."""
    if path.is_dir() and not path.is_symlink():
        if not is_leftover(path):
            with suppress(OSError):  # a full disk may refuse the new name, and deleting is what makes room
                path = path.rename(_aside(path, "-old"))
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Makes a file, or all the files below a folder, survive the loss of the node."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as handle:
                os.fsync(handle.fileno())


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yields a free path for a file or a folder, which takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = _aside(path)
    remove(aside)
    try:
        yield aside
        flush_to_disk(aside)
        if aside.is_dir():
            remove(path)
        aside.replace(path)
    finally:
        remove(aside)


def remove_leftovers(folder: Path) -> None:
    """Call it only while holding the folder's lock."""
    for path in filter(is_leftover, folder.glob(".*")):
        remove(path)


def write_text(path: Path, text: str) -> None:
    with written_aside(path) as aside:
        aside.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=1) + "\n")


def json_line(value: Any) -> str:
    """One line of JSON Lines. Unicode's other line breaks are escaped, as some readers split at them."""
    line = json.dumps(value, ensure_ascii=False)
    return line.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085") + "\n"


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    with written_aside(path) as aside, aside.open("w", encoding="utf-8") as file:
        file.writelines(map(json_line, rows))


def read_stored_json(path: Path) -> Any:
    """Reads JSON that a program wrote."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}.") from None


def read_journal(path: Path) -> list[Any]:
    """The rows of a JSON Lines file that grows by appending, less any that a kill has torn."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


@contextmanager
def locked(path: Path, *, busy: str | None = None) -> Iterator[None]:
    """Holds an OS lock, which ends with this process. Waits for it, or fails at once with the message `busy`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+", errors="replace") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise UserError(f"{busy} The lock is held by {file.read().strip() or 'another process'}.") from None
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            log.warning("The file system of %s has no locks, so nothing stops a second job from writing there.", path)
        file.seek(0)
        if "process ".startswith(file.read(8)):  # else the file is someone else's, and only its lock is used
            file.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
        yield


def is_locked(path: Path) -> bool:
    """Whether another process holds the lock. Where that cannot be told, it may."""
    try:
        with path.open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno != errno.ENOENT
    return False


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def value_digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
