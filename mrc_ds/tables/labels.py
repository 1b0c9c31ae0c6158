"""`mrc-ds convert TABLE --documents`: a table of values becomes training data, each value found in its document."""

import logging
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.data.examples import Example, Reference
from mrc_ds.data.formats.output import writer_for
from mrc_ds.data.reading.files import BadRecord, Reading
from mrc_ds.documents.folders import sources_in
from mrc_ds.documents.passages import passage_spans
from mrc_ds.documents.reading import read_documents
from mrc_ds.runs.ownership import Guard
from mrc_ds.settings.groups import FileSettings
from mrc_ds.system.errors import UserError
from mrc_ds.system.progress import progress
from mrc_ds.tables.columns import CHECKED, Column, read_columns
from mrc_ds.tables.corrections import Corrections
from mrc_ds.tables.places import Cues, Span
from mrc_ds.tables.sheets import Sheet
from mrc_ds.tables.values import mentions, places_of, text_of

log = logging.getLogger(__name__)

_LOOK_ALIKES, _AT_RANDOM = 2, 1  # passages without the value, for each cell
_KNOWN_VALUES = 30  # the commonest of a column of text, which are the look-alikes in other documents


class _Cell(NamedTuple):
    file: str
    column: Column
    text: str  # the document's
    places: list[list[Span]]  # of each value


def write_labels(
    table: Path, documents: Path, questions: Path, output: Path, *, settings: FileSettings, overwrite: bool
) -> dict[str, Any]:
    """Returns a summary."""
    columns, outputs = read_columns(questions), (output, Path(f"{output}.skipped.jsonl"))
    writer_for(output)  # refuses a format that we cannot write, before the work
    guard = Guard([table, documents, questions], overwrite)
    guard.check_files(outputs)
    corrections = open_labelled(table, columns, settings.encoding)
    reading, cues = Reading(), {column: Cues(column.question) for column in columns}
    cells = list(_cells(corrections, columns, documents, settings.encoding, reading.bad))
    if reading.bad and settings.on_bad_record != "skip":
        raise UserError(
            f"{reading.bad[0]}\n{len(reading.bad)} of the {len(cells) + len(reading.bad)} cells are bad records. "
            "Correct them, or pass --on_bad_record skip to list them and leave them out."
        )
    if not any(cell.places for cell in cells):
        raise UserError(f"No value of {table} was found in the documents of {documents}, so there is nothing to learn.")
    known: dict[Column, Counter[str]] = {column: Counter() for column in columns}
    for cell in cells:
        cues[cell.column].learn(cell.text, cell.places)
        known[cell.column].update(cell.text[slice(*own[0])] for own in cell.places)
    for own in cues.values():
        own.settle()
    for cell in cells:
        others = [text for text, _ in known[cell.column].most_common(_KNOWN_VALUES)]
        reading.examples += _examples(cell, cues[cell.column], others)
    with guard.replacing(*outputs) as new:
        reading.write(new)
    if reading.bad:
        log.warning("The %d bad records are listed in %s.", len(reading.bad), outputs[1])
    return {
        "output": str(output),
        "documents": len({cell.file for cell in cells}),
        "values": sum(len(cell.places) for cell in cells),
        "blanks": sum(not cell.places for cell in cells),
        "bad_records": len(reading.bad),
        "questions": len(reading.examples),
    }


def open_labelled(table: Path, columns: Sequence[Column], encoding: str | None) -> Corrections:
    """Refuses a table that holds no labels for these columns."""
    corrections = Corrections(sheet := Sheet(table, encoding), columns)
    if lacking := [column.name for column in columns if not sheet.has(column.name)]:
        raise UserError(f"{table} has no column {lacking[0]}. Add it, or take its question out.")
    if not any(corrections.is_label(file, column) for file in sheet.rows for column in columns):
        raise UserError(
            f"{table} holds no labels. In a table that mrc-ds filled, those are the cells that you have changed, and "
            f"the rows that you have marked in a column `{CHECKED}`."
        )
    return corrections


def _cells(
    corrections: Corrections, columns: Sequence[Column], documents: Path, encoding: str | None, bad: list[BadRecord]
) -> Iterator[_Cell]:
    """Those that are labels. One with a value that cannot be found joins `bad`, as the rest of it would mislead."""
    sheet = corrections.sheet
    labelled = {file: own for file in sheet.rows if (own := [c for c in columns if corrections.is_label(file, c)])}
    sources = [source for source in sources_in([documents]) if text_of(source.name) in labelled]

    def refuse(file: str, column: Column, cause: str) -> None:
        cell = {column.name: text_of(sheet.cell(file, column.name))}
        bad.append(BadRecord(str(sheet.path), f"row {sheet.rows[file] + 1}", f"{file}:{column.name}", cause, cell))

    for file in sorted(labelled.keys() - {text_of(source.name) for source in sources}):
        for column in labelled[file]:
            refuse(file, column, f"{documents} has no document {file}")
    with progress("finding the values", len(sources), "documents") as advance:
        for source, document in read_documents(sources, encoding):
            for column in labelled[file := text_of(source.name)]:
                try:
                    values = corrections.values(file, column)
                except UserError as error:
                    refuse(file, column, str(error))
                    continue
                places = [places_of(value, document.text, column) for value in values]
                if not document.text:
                    refuse(file, column, document.caveat.rstrip("."))
                elif not all(places):
                    refuse(file, column, f"{values[places.index([])]!r} is not in the document")
                else:
                    yield _Cell(file, column, document.text, places)
            advance(1)


def _examples(cell: _Cell, cues: Cues, others: Sequence[str]) -> Iterator[Example]:
    """The passages that answer the question, and a few that lack the value. Any other that has it is left out."""
    text, column, spans = cell.text, cell.column, list(passage_spans(cell.text))

    def example(number: int, span: Span, parts: Sequence[Span]) -> Example:
        asked = Example(f"{cell.file}:{column.name}:{number}", column.question, text[slice(*span)], article=cell.file)
        references = [Reference(text[start:end], start - span[0]) for start, end in sorted(parts)]
        return asked.with_answers([references] if references else [])

    def best_places(span: Span) -> dict[int, Span]:
        """Of each value that starts in the passage."""
        inside = ([place for place in own if span[0] <= place[0] < span[1]] for own in cell.places)
        return {n: max(own, key=lambda place: cues.of_place(text, place)) for n, own in enumerate(inside) if own}

    held, left = {number: best_places(span) for number, span in enumerate(spans)}, set(range(len(cell.places)))
    while left:  # the passage with most of the values, and of those the one with the best place
        number = max(
            held,
            key=lambda n: (
                len(left & held[n].keys()),
                max((cues.of_place(text, own) for own in held[n].values()), default=0),
            ),
        )
        parts = list(held[number].values())
        yield example(number, (spans[number][0], max(spans[number][1], *(end for _, end in parts))), parts)
        left -= held[number].keys()

    def likeness(number: int) -> tuple[bool, float]:
        passage = text[slice(*spans[number])]
        has_one = (
            any(other in passage for other in others) if column.type == "text" else bool(mentions(passage, column))
        )
        return has_one, cues.of_passage(passage)

    without = sorted((number for number in held if not held[number]), key=likeness, reverse=True)
    rest = without[_LOOK_ALIKES:]
    sampled = random.Random(f"{cell.file}:{column.name}").sample(rest, min(_AT_RANDOM, len(rest)))
    yield from (example(number, spans[number], []) for number in (*without[:_LOOK_ALIKES], *sampled))
