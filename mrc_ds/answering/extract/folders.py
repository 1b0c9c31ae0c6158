"""Reads a folder's documents a few at a time, so that memory does not grow with their number."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mrc_ds.data.documents.faults import Unreadable
from mrc_ds.data.documents.files import Document, files_below, is_document, read_document
from mrc_ds.data.reading.repairs import whole_characters
from mrc_ds.system.errors import UserError

log = logging.getLogger(__name__)

# A group ends at either limit. It fills a few batches, and is all the work that a stop can lose.
_CHARACTERS_IN_A_GROUP, _QUESTIONS_IN_A_GROUP = 100_000, 128


class Source(NamedTuple):
    path: str
    name: str  # what the results call it


Group = list[tuple[Source, Document]]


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


def groups_of(sources: Iterable[Source], questions: int, encoding: str | None) -> Iterator[Group]:
    """A file that cannot be read comes as a document with no text, whose caveat says why."""
    group, characters = [], 0
    for source in sources:
        try:
            document = read_document(Path(source.path), encoding)
        except Unreadable as problem:
            document = Document("", caveat=whole_characters(str(problem)))
        if document.caveat:
            log.warning("%s: %s", source.name, document.caveat)
        group.append((source, document))
        characters += len(document.text)
        if characters * questions >= _CHARACTERS_IN_A_GROUP or len(group) * questions >= _QUESTIONS_IN_A_GROUP:
            yield group
            group, characters = [], 0
    if group:
        yield group


def turns_of(group: Group, questions: list[str]) -> list[list[str]]:
    """All the questions in one turn, unless the group's last document has taken it far past its limit."""
    characters = sum(len(document.text) for _, document in group)
    at_once = max(2 * _CHARACTERS_IN_A_GROUP // max(characters, 1), 1)
    return [questions[first : first + at_once] for first in range(0, len(questions), at_once)]
