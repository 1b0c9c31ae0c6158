"""`mrc-ds extract`: checks what it was given, answers what is left to answer, and writes the table."""

import logging
import os
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from mrc_ds.answering.extract.groups import Group, groups_of, turns_of
from mrc_ds.answering.extract.table import FILE, PROBLEM, Row, cells_of, header_of, read_questions, writer_for
from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.documents.folders import Source, sources_in
from mrc_ds.documents.reading import READING
from mrc_ds.runs.ownership import Guard
from mrc_ds.system.files import value_digest
from mrc_ds.system.journal import Journal, journal_for
from mrc_ds.system.progress import progress
from mrc_ds.system.text import encoding_of

log = logging.getLogger(__name__)


class Extraction:
    def __init__(
        self, model: str, documents: Path, questions: Path, table: Path, encoding: str | None, overwrite: bool
    ) -> None:
        """Refuses all that can be refused without the model, which takes a while to load."""
        self.questions, self.table, self.encoding = read_questions(questions), table, encoding
        encoding_of(b"", encoding)  # refuses an unknown one
        self.sources = sources_in([documents], own_files=(questions, table))
        linked = [source.path for source in self.sources if os.path.realpath(source.path) == os.path.realpath(table)]
        self.guard = Guard([model, questions, documents, *linked], overwrite)
        self.guard.check_files([table])
        self.write = writer_for(table, len(self.sources))

    def run(self, reader: Reader) -> dict[str, Any]:
        """Returns a summary."""
        reader = reader.for_documents()
        cut = reader.cut_questions([Example(name, question, "") for name, question in self.questions.items()])
        starts = {name: cut[question] for name, question in self.questions.items() if question in cut}
        notes = [f'of the question for {name}, the model read only "{start}"' for name, start in starts.items()]
        if not reader.spec.may_give_no_answer:
            log.warning(
                "This model cannot abstain: it fills every cell, even where a document has no answer. Use one that "
                "was trained on unanswerable questions, or leave its weak answers blank with --min_confidence 0.5."
            )
        job = value_digest([reader.digest, asdict(reader.spec), self.questions, self.encoding, READING])
        keys = {source: value_digest([job, source.name, *source.stamp()]) for source in self.sources}
        with journal_for(self.table) as journal:
            problems = self._fill(journal, keys, reader)
            with self.guard.replacing(self.table) as new, new.open("wb") as file:
                self.write(file, header_of(self.questions), (_with_notes(journal[key], notes) for key in keys.values()))
        if problems:
            log.warning("%d of %d files were not read whole. The column %s says why.", problems, len(keys), PROBLEM)
        return {
            "output": str(self.table),
            "documents": len(keys),
            "problems": problems,
            "abstains": reader.spec.may_give_no_answer,
            "calibrated": reader.spec.calibration is not None,
        } | ({"questions_cut_to": starts} if starts else {})

    def _fill(self, journal: Journal, keys: dict[Source, str], reader: Reader) -> int:
        """Returns how many files have a problem. Those are always tried again, as a library may have been the cure."""
        missing = [source for source, key in keys.items() if key not in journal or journal[key][PROBLEM]]
        done, problems = len(keys) - len(missing), 0
        log.info("extracting: %d of %d documents are left.", len(missing), len(keys))
        with progress("extracting", len(keys), "documents", done) as advance:
            for group in groups_of(missing, len(self.questions), self.encoding):
                rows = self._rows(group, reader)
                journal.add({keys[source]: row for (source, _), row in zip(group, rows, strict=True)})
                problems += sum(bool(row[PROBLEM]) for row in rows)
                advance(len(group))
        return problems

    def _rows(self, group: Group, reader: Reader) -> list[Row]:
        rows: list[Row] = [{FILE: source.name, PROBLEM: document.caveat or None} for source, document in group]
        documents = [document for _, document in group]
        for names in turns_of(group, list(self.questions)):
            cells = list(product(zip(rows, documents, strict=True), names))
            asked = [(self.questions[name], document.text) for (_, document), name in cells if document.text]
            found = iter(reader.answer_all(*zip(*asked, strict=True)) if asked else [])
            for (row, document), name in cells:
                row |= cells_of(name, document, next(found) if document.text else [], reader.spec.tagger)
        return rows


def _with_notes(row: Row, notes: list[str]) -> Row:
    return row | {PROBLEM: "; ".join(filter(None, [row[PROBLEM], *notes])) or None}
