"""Documents a few at a time, so that memory does not grow with their number."""

from collections.abc import Iterable, Iterator

from mrc_ds.documents.document import Document
from mrc_ds.documents.folders import Source
from mrc_ds.documents.reading import read_documents

# A group ends at either limit. It fills a few batches, and is all the work that a stop can lose.
_CHARACTERS_IN_A_GROUP, _QUESTIONS_IN_A_GROUP = 100_000, 128

Group = list[tuple[Source, Document]]


def groups_of(sources: Iterable[Source], questions: int, encoding: str | None) -> Iterator[Group]:
    group, characters = [], 0
    for source, document in read_documents(sources, encoding):
        group.append((source, document))
        characters += len(document.text)
        if characters * questions >= _CHARACTERS_IN_A_GROUP or len(group) * questions >= _QUESTIONS_IN_A_GROUP:
            yield group
            group, characters = [], 0
    if group:
        yield group
