"""`mrc-ds ask --passages`: the best answers to one question, from texts or from a folder's documents."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mrc_ds.answering.extract.folders import Source, groups_of
from mrc_ds.answering.reader import Reader
from mrc_ds.data.documents.files import Document
from mrc_ds.data.reading.repairs import whole_characters
from mrc_ds.scoring.decoder import Answer
from mrc_ds.scoring.ranking import rank_across
from mrc_ds.system.errors import UserError
from mrc_ds.system.progress import progress


def answers_in(
    reader: Reader,
    question: str,
    texts: Sequence[str],
    sources: Sequence[Source],
    top_k: int,
    in_parts: bool,
    translating: dict[str, Any],
) -> list[dict[str, Any]]:
    """From `sources` if there are any, and then each answer names its file and line. Otherwise from `texts`.

    With `in_parts`, it gives the parts of the answer in the best passage, in place of the ranking.
    """
    ranker = reader.for_choosing_passages() if in_parts else reader
    if sources:
        answers, documents = _best_answers(ranker, question, sources, top_k, translating)
    else:
        answers, documents = ranker.answer_from(question, texts, top_k, **translating), {}
    if in_parts and answers:
        number = answers[0].passage
        text = documents[number].text if sources else texts[number]
        answers = [replace(part, passage=number) for part in reader.answer_all(question, text, **translating)]
    if not sources:
        return [answer.to_dict() for answer in answers]
    return [
        a.to_dict()
        | {"file": whole_characters(sources[a.passage].path), "line": documents[a.passage].place_of(a.start)}
        for a in answers
    ]


def _best_answers(
    reader: Reader, question: str, sources: Sequence[Source], top_k: int, translating: dict[str, Any]
) -> tuple[list[Answer], dict[int, Document]]:
    """As `Reader.answer_from`. Of the documents that have been read, only those of the best answers are kept."""
    best: list[Answer] = []
    kept: dict[int, Document] = {}
    first, any_read = 0, False
    with progress("reading", len(sources), "documents") as advance:
        for group in groups_of(sources, 1, None):
            read = {number: document for number, (_, document) in enumerate(group, first) if document.text}
            numbers, kept = list(read), kept | read
            found = reader.answer_from(question, [document.text for document in read.values()], top_k, **translating)
            offers = [*best, *(replace(answer, passage=numbers[answer.passage]) for answer in found)]
            best = rank_across([(answer.passage, kept[answer.passage].text, [answer]) for answer in offers], top_k, 0)
            kept = {answer.passage: kept[answer.passage] for answer in best}
            first, any_read = first + len(group), any_read or bool(read)
            advance(len(group))
    if not any_read:
        raise UserError("None of the files in --passages can be read. The warnings above say why.")
    return best, kept
