"""`mrc-ds ask --passages`: one question, asked of texts or of a folder's documents."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.answering.reader import Reader
from mrc_ds.answering.response import Response
from mrc_ds.data.formats.json_text import json_values
from mrc_ds.data.formats.records import Fields, as_list
from mrc_ds.data.passages import Passage
from mrc_ds.data.reading.repairs import whole_characters
from mrc_ds.documents.document import Document
from mrc_ds.documents.folders import Source, needs_library, sources_in
from mrc_ds.documents.groups import groups_of
from mrc_ds.outputs.answer import Answer
from mrc_ds.scoring.ranking import rank_across
from mrc_ds.system.errors import UserError
from mrc_ds.system.progress import progress
from mrc_ds.system.text import read_text
from mrc_ds.system.values import convert

_LISTS = {".json", ".jsonl", ".ndjson"}


class Passages(NamedTuple):
    """The texts themselves, or else the documents that are to be read once the model is there."""

    texts: Sequence[Passage] = ()
    sources: Sequence[Source] = ()

    @classmethod
    def named(cls, given: str) -> "Passages":
        if given.lstrip().startswith("[") and not os.path.exists(given):
            return cls(_listed(given, Path("--passages")))
        paths = list(map(Path, [given] if os.path.isdir(given) else convert(given, tuple[str, ...], "--passages")))
        if any(path.is_dir() or needs_library(path) for path in paths):
            return cls(sources=sources_in(paths))
        return cls([text for path in paths for text in _texts_in(path)])

    def ask(
        self, reader: Reader, question: str, top_k: int, in_parts: bool, **translating: Any
    ) -> list[dict[str, Any]]:
        """The ranking, or `in_parts` the whole answer. An answer from a document names its file and line."""
        if not self.sources:
            (response,) = reader.respond([question], [self.texts], top_k, **translating)
            return [answer.to_dict() for answer in (response.parts if in_parts else response.answers)]
        response, documents = _from_documents(reader.for_documents(), question, self.sources, top_k, translating)
        return [
            a.to_dict()
            | {"file": whole_characters(self.sources[a.passage].path), "line": documents[a.passage].place_of(a.start)}
            for a in (response.parts if in_parts else response.answers)
        ]


def _texts_in(path: Path) -> list[Passage]:
    is_list = not _LISTS.isdisjoint(suffix.lower() for suffix in path.suffixes)
    return _listed(read_text(path), path) if is_list else [Passage(read_text(path))]


def _listed(json_text: str, path: Path) -> list[Passage]:
    """A JSON list or JSON Lines, of texts or of objects that have one."""
    items = [item for _, value in json_values(json_text, path) for item in as_list(value)]
    texts: list[Any] = [Fields(item)["context"] if isinstance(item, Mapping) else item for item in items]
    if odd := [number for number, text in enumerate(texts, 1) if not isinstance(text, str)]:
        raise UserError(f"{path}: passage {odd[0]} must be text, or an object with a `text` or a `context`.")
    return list(map(Passage.of, items))


def _from_documents(
    reader: Reader, question: str, sources: Sequence[Source], top_k: int, translating: dict[str, Any]
) -> tuple[Response, dict[int, Document]]:
    """As `Reader.respond`. Of the documents that have been read, only those of the best answers are kept."""
    best = Response([], [], -1.0, None)
    kept: dict[int, Document] = {}
    first, any_read = 0, False
    with progress("reading", len(sources), "documents") as advance:
        for group in groups_of(sources, 1, None):
            read = {number: document for number, (_, document) in enumerate(group, first) if document.text}
            numbers, kept = list(read), kept | read
            (found,) = reader.respond([question], [[document.text for document in read.values()]], top_k, **translating)
            offers = [*best.answers, *_renumbered(found.answers, numbers)]
            if found.lead > best.lead:
                best = found._replace(parts=_renumbered(found.parts, numbers), readings=())
            best = best._replace(answers=rank_across([(a.passage, kept[a.passage].text, [a]) for a in offers], top_k))
            kept = {answer.passage: kept[answer.passage] for answer in (*best.answers, *best.parts)}
            first, any_read = first + len(group), any_read or bool(read)
            advance(len(group))
    if not any_read:
        raise UserError("None of the files in --passages can be read. The warnings above say why.")
    return best, kept


def _renumbered(answers: Sequence[Answer], numbers: Sequence[int]) -> list[Answer]:
    return [replace(answer, passage=numbers[answer.passage]) for answer in answers]
