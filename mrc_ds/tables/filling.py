"""From a reader's answers in each passage of a document to the cells of a column."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from mrc_ds.answering.reader import Reader, examples_of
from mrc_ds.data.examples import NOWHERE
from mrc_ds.data.words import whole_words
from mrc_ds.documents.document import Document
from mrc_ds.documents.passages import passage_spans
from mrc_ds.outputs.answer import Answer
from mrc_ds.scoring.quotation import with_sentence
from mrc_ds.tables.columns import PROBLEM, Column
from mrc_ds.tables.values import key_of, mentions, on_one_line

Cells = dict[str, Any]  # by their columns' names. `problem` says what is doubtful

_PASSAGES_AT_ONCE = 512
_LONGEST_SENTENCE = 400  # characters on each side of a value
_NO_VALUE = re.compile(r"\W*(the|an?|and|or|of|this|that|[的和及与與])?\W*", re.IGNORECASE)
# A reader of single spans gives a list as one. What stands in brackets there is mostly a short name for the same thing.
_BETWEEN_ITEMS = re.compile(r"(?:\s*(?:[(（][^)）]*(?:[)）]|$)|,?\s+and\b|[;；、]|以及))+\s*")


class Reading(NamedTuple):
    """Of one passage, for one question."""

    start: int
    text: str
    answers: list[Answer]
    parts: list[Answer]
    null: float  # its logits of no answer


class Found(NamedTuple):
    answer: Answer  # with its place in the document
    readings: tuple[str, ...]
    rank: float


def fill(reader: Reader, asked: Sequence[tuple[Document, Column]]) -> list[Cells]:
    """Each passage is read by itself, as it is in training, so that each may say that it has no answer."""
    spans = {text: list(passage_spans(text)) for text in {document.text for document, _ in asked}}
    pairs = [(n, start, d.text[start:end]) for n, (d, _) in enumerate(asked) for start, end in spans[d.text]]
    unfiltered = reader.with_answer_settings(min_confidence=0.0)
    found: list[list[list[Found]]] = [[] for _ in asked]
    doubts = [0.0] * len(asked)  # the highest confidence of any value, also of those that were not taken
    for first in range(0, len(pairs), _PASSAGES_AT_ONCE):
        numbers, starts, texts = zip(*pairs[first : first + _PASSAGES_AT_ONCE], strict=True)
        decoded = unfiltered.decoded(examples_of([asked[number][1].question for number in numbers], texts))
        readings = map(Reading, starts, texts, decoded.answers, decoded.parts, decoded.decisions.null.tolist())
        for number, reading in zip(numbers, readings, strict=True):
            values, doubt = values_in(reading, asked[number][1], reader)
            found[number] += [values] * bool(values)
            doubts[number] = max(doubts[number], doubt)
    return [_cells(*pair, chosen(own, pair[1]), doubt) for pair, own, doubt in zip(asked, found, doubts, strict=True)]


def values_in(reading: Reading, column: Column, reader: Reader) -> tuple[list[Found], float]:
    """The passage's values, if it has any above no answer; and the confidence of its best, even if it has not."""
    spec, given = reader.spec, list(takewhile(lambda answer: answer.text, reading.answers))
    typed = ((answer, values) for answer in reading.answers if (values := list(_values_of(answer, reading, column))))
    best, values = next(typed, (None, []))
    if best is None or best not in given:
        return [], best.confidence if best else 0.0
    if column.several and len(reading.parts) > 1:
        values = [value for part in reading.parts for value in _values_of(part, reading, column)] or values
    elif column.several and column.type == "text" and not spec.tagger and best.start != NOWHERE:
        values = [value for item in _items(best, reading.text) for value in _values_of(item, reading, column)]
    # A reader that has learnt to abstain says best by its lead over no answer which passage is the right one.
    rank = best.score - reading.null if spec.abstains else best.confidence
    sure = [(answer, readings) for answer, readings in values if answer.confidence >= spec.answers.min_confidence]
    return [
        Found(
            replace(a, start=a.start + reading.start, end=a.end + reading.start) if a.start >= 0 else a, readings, rank
        )
        for a, readings in sure
    ], best.confidence


def _values_of(answer: Answer, reading: Reading, column: Column) -> Iterator[tuple[Answer, tuple[str, ...]]]:
    """A span of a typed column counts only for the values that it touches, and stands for the whole of each."""
    text = reading.text
    if answer.start == NOWHERE:
        if answer.text and column.type == "text":  # a yes or a no
            yield answer, (answer.text,)
        return
    start, end = whole_words(text, answer.start, answer.end)
    if column.type == "text":
        words = text[start:end].strip(' \n,;:，；：、“”"') or text[start:end]
        start = text.index(words, start)
        if not (_NO_VALUE.fullmatch(words) and words != text):
            yield replace(answer, text=words, start=start, end=start + len(words)), (on_one_line(words),)
        return
    touched = [own for own in _mentions(text, column) if own.start < end and start < own.end]
    for own in touched:  # a lone value keeps the span's other words, such as its currency
        left, right = (min(start, own.start), max(end, own.end)) if len(touched) == 1 else (own.start, own.end)
        yield replace(answer, text=text[left:right], start=left, end=right), own.readings


_mentions = lru_cache(maxsize=4)(mentions)


def _items(answer: Answer, text: str) -> Iterator[Answer]:
    start = answer.start
    for gap_start, gap_end in [
        *(gap.span() for gap in _BETWEEN_ITEMS.finditer(text, start, answer.end)),
        (answer.end, 0),
    ]:
        if start < gap_start:
            yield replace(answer, start=start, end=gap_start)
        start = gap_end


def chosen(by_passage: Sequence[list[Found]], column: Column) -> list[Found]:
    """From the best passage alone. Elsewhere, what a reader tags is mostly a heading, or a short form of the same."""
    best = max(by_passage, key=lambda values: values[0].rank, default=[])
    distinct = {key_of(found.readings[0], column): found for found in best[::-1]}
    return sorted(distinct.values(), key=lambda found: found.answer.start) if column.several else best[:1]


def _cells(document: Document, column: Column, values: Sequence[Found], doubt: float) -> Cells:
    doubtful = [found for found in values if len(found.readings) > 1]
    advice = " Give the column an `order`." * (column.type == "date")
    problems = [f"{column.name}: {own.answer.text} may be {' or '.join(own.readings)}.{advice}" for own in doubtful]
    listed: list[list[Any]] = [
        [on_one_line(own.answer.text) if own in doubtful else _as_cell(own.readings[0], column) for own in values],
        [on_one_line(own.answer.text) for own in values],
        [document.place_of(own.answer.start) for own in values],
        [round(own.answer.confidence, 3) for own in values] or [round(1 - doubt, 3)],  # a blank may be wrong too
        list(dict.fromkeys(_sentence(own.answer, document.text) for own in values)),
    ]
    cells = {
        name: own if column.several else next(iter(own), None) for name, own in zip(column.cells, listed, strict=True)
    }
    return cells | {PROBLEM: " ".join(problems)}


def _as_cell(value: str, column: Column) -> Any:
    """A spreadsheet keeps 15 digits of a number, so a longer one stays text."""
    if column.type != "number" or len(value) > 15:
        return value
    return float(value) if "." in value else int(value)


def _sentence(answer: Answer, text: str) -> str | None:
    if answer.start == NOWHERE:
        return None
    quoted = with_sentence(answer, text)
    first = max(answer.start - quoted.sentence_start - _LONGEST_SENTENCE, 0)
    last = answer.end - quoted.sentence_start + _LONGEST_SENTENCE
    return "…" * bool(first) + on_one_line(quoted.sentence[first:last]) + "…" * (last < len(quoted.sentence))
