"""The window cache. An entry is named by the very questions that were cut, so it cannot stand for any others."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from mrc_ds import data
from mrc_ds.data.examples import Example
from mrc_ds.system.cache import cache_root
from mrc_ds.system.code import source_digests
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import is_locked, locked, read_stored_json, remove, write_json, written_aside

if TYPE_CHECKING:
    from mrc_ds.data.windows.windower import Windower

log = logging.getLogger(__name__)

_SUMMARY = "summary.json"


def cache_folder(chosen: str | None) -> Path:
    return Path(chosen or cache_root() / "windows")


@cache
def _code_digest() -> list[str]:
    """Any change to the code that cuts and stores windows gives new entries."""
    return [version("tokenizers"), *source_digests(data)]


def entry_name(examples: Sequence[Example], windower: "Windower", options: Any) -> str:
    digest = xxhash.xxh3_128(windower.tokenizer.definition.encode())
    digest.update(json.dumps([_code_digest(), windower.settings.values(), options]).encode())
    for e in examples:
        texts = e.question, e.context, e.references, e.answer_parts, e.translations, e.translation_references
        digest.update(json.dumps(texts, sort_keys=True, ensure_ascii=False).encode())
    return digest.hexdigest()


def is_whole(entry: Path) -> bool:
    """Scratch disks are purged file by file."""
    try:
        return all((entry / name).stat().st_size == size for name, size in summary_of(entry)["sizes"].items())
    except (UserError, OSError):
        return False


def summary_of(entry: Path) -> dict[str, Any]:
    summary: dict[str, Any] = read_stored_json(entry / _SUMMARY)
    return summary


def build_once(entry: Path, build: Callable[[Path], dict[str, Any]]) -> None:
    """`build` writes into a folder, and returns what to remember of it."""
    for leftover in _abandoned(entry.parent):
        remove(leftover)
    with locked(entry.with_suffix(".lock")):
        if is_whole(entry):
            log.info("Using the windows cached in %s.", entry)
            entry.with_suffix(".lock").touch()  # its time is that of the last use
            return
        with written_aside(entry) as aside:
            aside.mkdir()
            summary = build(aside)
            write_json(aside / _SUMMARY, summary | {"sizes": {f.name: f.stat().st_size for f in aside.iterdir()}})


def _abandoned(folder: Path) -> list[Path]:
    """What killed builds left. A build holds its entry's lock."""
    found = (re.fullmatch(r"\.([0-9a-f]{32})\..+\.partial", path.name) for path in folder.glob(".*.partial"))
    return [folder / name[0] for name in found if name and not is_locked(folder / f"{name[1]}.lock")]


class Entry(NamedTuple):
    path: Path
    size: int  # in bytes
    idle_days: float


def entries(folder: Path) -> list[Entry]:
    """The least recently used first. Nothing else that lies in the folder is listed, or ever pruned."""
    found = []
    for path in (*folder.glob("[0-9a-f]" * 32), *_abandoned(folder)):
        lock = path.with_suffix(".lock")
        if path.name.startswith(".") or lock.exists():
            used = max(place.stat().st_mtime for place in (path, lock) if place.exists())
            found.append(Entry(path, sum(file.stat().st_size for file in path.iterdir()), (time.time() - used) / 86400))
    return sorted(found, key=lambda entry: -entry.idle_days)


def prune(listed: Iterable[Entry], days: float) -> list[Entry]:
    """Deletes the entries unused for so long, and what killed builds left. Returns those."""
    old = [entry for entry in listed if entry.idle_days >= days or entry.path.name.startswith(".")]
    old = [entry for entry in old if not is_locked(entry.path.with_suffix(".lock"))]
    for entry in old:
        remove(entry.path)
    return old
