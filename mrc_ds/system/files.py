"""Writes that a kill cannot leave half done, locks that a kill releases, and digests."""

import errno
import fcntl
import json
import logging
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from mrc_ds.system.errors import UserError

log = logging.getLogger(__name__)

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # of a model folder, the better first


def real(path: Path) -> Path:
    """Where a write to `path` ends up: past every symbolic link, also one whose target is not there yet."""
    return Path(os.path.realpath(path))


def aside_of(path: Path, purpose: str = "") -> Path:
    """A hidden name beside `path` that only this process uses. A long name is cut, to leave room for the rest."""
    name = os.fsencode(path.name)[:128].decode(errors="ignore")
    return path.with_name(f".{name}.{socket.gethostname()}-{os.getpid()}{purpose}.partial")


def is_leftover(path: Path) -> bool:
    """What a process left that was killed while it wrote or deleted."""
    return path.name.startswith(".") and path.name.endswith(".partial")


def remove(path: Path) -> None:
    """A folder first loses its name, so that a kill leaves no half of it there."""
    if path.is_dir() and not path.is_symlink():
        if not is_leftover(path):
            with suppress(OSError):  # a full disk may refuse the new name, and deleting is what makes room
                path = path.rename(aside_of(path, "-old"))
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Makes a file, or all the files below a folder, survive the loss of the node."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as handle:
                os.fsync(handle.fileno())


def lack_of_room(error: BaseException | None) -> int | None:
    """The error number, if a full disk, a quota or `ulimit -f` is behind this error, whichever library raised it."""
    while isinstance(error, Exception):
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            return error.errno
        for number in NO_ROOM:  # Rust and C++ libraries pass on the system's words, and libxml2 the error's name
            if not isinstance(error, UserError) and re.search(
                f"{os.strerror(number)}|IO_{errno.errorcode[number]}", str(error)
            ):
                return number
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """A lack of room in the block becomes a plain OSError, which names `path` and not some scratch file."""
    try:
        yield
    except Exception as error:
        if number := lack_of_room(error):
            raise OSError(number, os.strerror(number), str(path)) from None
        raise


def require_writable(path: Path) -> None:
    """Fails now if a file or folder could not be put at `path` later. It leaves nothing behind."""
    target = real(path)
    folder = next(parent for parent in (*target.parents, target) if os.path.lexists(parent))
    try:
        with writing_to(path):
            if os.path.islink(target):  # only a loop of links leads to a link
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            if os.path.exists(path) and not (path.is_file() or path.is_dir()):
                raise UserError(f"{path} cannot be written, as it is a device or a pipe. Name a file.")
            if not folder.is_dir():
                raise UserError(f"{path} cannot be written, as {folder} is not a folder.")
            if max(len(os.fsencode(part)) for part in target.parts) > os.pathconf(folder, "PC_NAME_MAX"):
                raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(b"?")
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        raise UserError(f"{path} cannot be written: {error.strerror}. Write somewhere else.") from None


def keep_mode(old: Path, new: Path) -> None:
    """A file that its user has made private stays so when it is replaced."""
    with suppress(OSError):  # there may be no such file, and some file systems have no modes
        shutil.copymode(old, new)


def put_in_place(new: Path, path: Path) -> None:
    """Moves a finished file to `path`, or to where that link points."""
    target = real(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    if new.parent.stat().st_dev != target.parent.stat().st_dev:  # a link may lead to another disk
        with written_aside(target) as aside:
            shutil.copy(new, aside)
        return
    flush_to_disk(new)
    keep_mode(target, new)
    new.replace(target)


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yields a free path for a file or a folder, which takes the place of `path` only if the block succeeds.

    A symbolic link stays, and its target is replaced. A folder goes with all that is in it, so a folder that the user
    has named is written with `outputs.new_folder`.
    """
    target = real(path)
    aside = aside_of(target)
    with writing_to(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        remove(aside)
        try:
            yield aside
            if aside.is_dir():
                flush_to_disk(aside)
                remove(target)
                aside.replace(target)
            else:
                put_in_place(aside, target)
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
    real(path.parent).mkdir(parents=True, exist_ok=True)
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


def weight_files(model: Path) -> list[Path]:
    return next(filter(None, (sorted(model.glob(pattern)) for pattern in WEIGHT_FILES)), [])
