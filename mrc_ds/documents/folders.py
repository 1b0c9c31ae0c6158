"""Finds the documents in folders."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mrc_ds.data.reading.repairs import whole_characters
from mrc_ds.system.errors import UserError

KINDS = {".pdf": "pdf", ".docx": "word"}  # each is the module that reads it
_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".markdown", ".rst")
# Hidden files, Office's locks, editors' backups, and what Windows and macOS leave in folders and archives.
_CLUTTER = re.compile(r"\..*|~\$.*|.*~|thumbs\.db|desktop\.ini|__macosx", re.IGNORECASE | re.DOTALL)


class Source(NamedTuple):
    path: str
    name: str  # what the results call it

    def stamp(self) -> list[object]:
        """Tells this file from any other, and changes when it does."""
        try:
            facts = os.stat(self.path)
        except OSError:
            return []
        return [os.path.abspath(self.path), facts.st_size, facts.st_mtime_ns]


def sources_in(given: Sequence[Path], own_files: Iterable[Path] = ()) -> list[Source]:
    """The files in these folders, and those that are named outright. A lone folder's own name is left off theirs.

    `own_files` are the command's questions and table, which may well lie among the documents.
    """
    own, sources = set(map(_place_of, own_files)), []
    for top in given:
        if not top.exists():
            raise UserError(f"{top} does not exist. Name a folder of documents.")
        for path in files_below(top) if top.is_dir() else [top]:
            if _place_of(path) not in own:
                name = path.relative_to(top) if len(given) == 1 and path != top else path
                sources.append(Source(str(path), whole_characters(str(name))))
    if not any(is_document(Path(source.path)) for source in sources):
        raise UserError(f"{', '.join(map(str, given))} holds no text, Markdown, PDF or Word (.docx) file.")
    return sources


def _place_of(path: Path) -> str:
    """A link keeps its own name here, so a document is not passed over because the table is a link to it."""
    return os.path.join(os.path.realpath(path.parent), path.name)


def files_below(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """In path order. Links are followed, except back up. A folder that cannot be listed stands for its files."""
    own = os.path.realpath(folder)
    if any(Path(passed).is_relative_to(own) for passed in above):
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        yield folder
        return
    for path in (folder / name for name in names if not _CLUTTER.fullmatch(name)):
        yield from files_below(path, (*above, own)) if os.path.isdir(path) else [path]


def needs_library(path: Path) -> bool:
    return path.suffix.lower() in KINDS


def is_document(path: Path) -> bool:
    return needs_library(path) or path.suffix.lower() in _TEXT_SUFFIXES
