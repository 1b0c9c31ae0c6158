"""What a file lists, labels aside. An example keeps this, so that its translation can be checked against the file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mrc_ds.system.files import value_digest


class Entry(NamedTuple):
    id: str  # as in its own file: without the prefix that it gets among several files
    question: str
    context: str
    number: int  # of the record in the file
    has_id: bool = True  # if not, `id` was made from `number`
    original: str | None = None  # in a parallel corpus, the `texts_digest` of what was translated


@dataclass(eq=False)
class Listing:
    """Also holds the questions that were skipped for their labels."""

    name: str
    entries: list[Entry] = field(default_factory=list, repr=False)
    translation: Mapping[str, Any] | None = None  # how the file was made, if it is a parallel corpus


class Listed(NamedTuple):
    file: Listing
    entry: Entry


def texts_digest(question: str, context: str) -> str:
    return value_digest([question, context])[:16]


def free_id(id: str, file_name: str, taken: set[str]) -> str:
    """Among several files, an id that an earlier one has taken gets its own file's name in front."""
    while id in taken:
        id = f"{file_name}:{id}"
    taken.add(id)
    return id
