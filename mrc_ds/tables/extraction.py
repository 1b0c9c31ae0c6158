"""`mrc-ds extract`: checks what it was given, answers what is left to answer, and writes or updates the table."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.data.formats.sheets import Styled
from mrc_ds.documents.folders import Source, is_document, sources_in
from mrc_ds.documents.groups import groups_of
from mrc_ds.documents.reading import READING
from mrc_ds.runs.ownership import Guard, is_ours
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import file_digest, value_digest
from mrc_ds.system.journal import Journal, journal_for
from mrc_ds.system.progress import progress
from mrc_ds.system.text import encoding_of
from mrc_ds.tables.columns import FILE, PROBLEM, Column, header_of, read_columns
from mrc_ds.tables.corrections import Corrections, Memory, memory_of, read_memory, write_memory
from mrc_ds.tables.filling import Cells, fill
from mrc_ds.tables.sheets import Row, Sheet, check_name, write_table
from mrc_ds.tables.values import text_of

log = logging.getLogger(__name__)

DOUBTFUL = 0.5  # a cell whose confidence is lower is shaded
_GONE = "The document is no longer there."
_CHANGED = "The document has changed since this row was corrected or checked."


class Extraction:
    def __init__(
        self, model: str, documents: Path, questions: Path, table: Path, encoding: str | None, overwrite: bool
    ) -> None:
        """Refuses all that can be refused without the model, which takes a while to load."""
        self.columns, self.table, self.encoding = read_columns(questions), table, encoding
        encoding_of(b"", encoding)  # refuses an unknown one
        self.sources = sources_in([documents], own_files=(questions, table))
        linked = [source.path for source in self.sources if os.path.realpath(source.path) == os.path.realpath(table)]
        self.guard = Guard([model, questions, documents, *linked], overwrite)
        check_name(table, len(self.sources))
        self._memory, self._is_touched = ({}, True) if overwrite else read_memory(table)
        self.guard.check_files([table], lambda _: is_ours(table) or self._corrections() is not None)
        self._paths = {source.name: source.path for source in self.sources}
        self._notes: list[str] = []

    def _corrections(self) -> Corrections | None:
        """None if the table is to be written anew, or is not one that we filled."""
        if self.guard.overwrite or not self.table.exists() or (is_ours(self.table) and not self._is_touched):
            return None
        try:
            sheet = Sheet(self.table)
        except UserError:
            if self._memory:  # it is ours, and the message says what to mend in it
                raise
            return None
        is_known = self._memory or any(
            sheet.has(f"{column.name}_text") and sheet.has(PROBLEM) for column in self.columns
        )
        return Corrections(sheet, self.columns, self._memory) if is_known else None

    def run(self, reader: Reader) -> dict[str, Any]:
        """Returns a summary."""
        reader = reader.for_documents()
        cut = reader.cut_questions([Example(column.name, column.question, "") for column in self.columns])
        starts = {column.name: cut[column.question] for column in self.columns if column.question in cut}
        self._notes = [f'of the question for {name}, the model read only "{start}"' for name, start in starts.items()]
        if not reader.spec.may_give_no_answer:
            log.warning(
                "This model cannot abstain: it fills every cell, even where a document has no answer. Use one that "
                "was trained on unanswerable questions, or leave its weak answers blank with --min_confidence 0.5."
            )
        self._job = value_digest([reader.digest, asdict(reader.spec), self.encoding, READING])
        self._stamps = {source: value_digest(source.stamp()) for source in self.sources}
        with journal_for(self.table) as journal:
            if not self.guard.overwrite:  # again, as another job may have held the table meanwhile
                self._memory, self._is_touched = read_memory(self.table)
            problems = self._fill(journal, reader)
            kept = self._write(journal)
        if problems:
            log.warning(
                "%d of %d files were not read whole. The column %s says why.", problems, len(self._paths), PROBLEM
            )
        return {
            "output": str(self.table),
            "documents": len(self.sources),
            "problems": problems,
            "corrections_kept": kept,
            "abstains": reader.spec.may_give_no_answer,
            "calibrated": reader.spec.calibration is not None,
        } | ({"questions_cut_to": starts} if starts else {})

    def _key(self, source: Source, column: Column) -> str:
        return value_digest([self._job, self._stamps[source], asdict(column)])

    def _known(self, journal: Journal, source: Source, column: Column) -> Cells | None:
        """What this model has answered for this document and column already."""
        key, memory = self._key(source, column), self._memory.get(text_of(source.name), {})
        found: Cells | None = journal[key] if key in journal else memory.get("answers", {}).get(key)
        return found

    def _fill(self, journal: Journal, reader: Reader) -> int:
        """Returns how many files have a problem. One that gave no text is tried again, as a library may be the cure."""
        corrections, problems = self._corrections(), 0

        def lacking(source: Source) -> list[Column]:
            known = ((column, self._known(journal, source, column)) for column in self.columns)
            return [
                column
                for column, cells in known
                if (cells is None or cells["is_unread"]) and not _is_theirs(corrections, text_of(source.name), column)
            ]

        missing = [source for source in self.sources if lacking(source)]
        log.info("extracting: %d of %d documents are left.", len(missing), len(self.sources))
        with progress("extracting", len(self.sources), "documents", len(self.sources) - len(missing)) as advance:
            for group in groups_of(missing, len(self.columns), self.encoding):
                asked = [(source, document, column) for source, document in group for column in lacking(source)]
                answers = iter(fill(reader, [(document, column) for _, document, column in asked if document.text]))
                journal.add(
                    {
                        self._key(source, column): (next(answers) if document.text else _blank(column))
                        | {"caveat": document.caveat, "is_unread": not document.text}
                        for source, document, column in asked
                    }
                )
                advance(len(group))
        for source in self.sources:
            problems += any((self._known(journal, source, column) or {}).get("caveat") for column in self.columns)
        return problems

    def _rows(self, journal: Journal, corrections: Corrections | None) -> Iterator[tuple[Row, list[str], Memory]]:
        """Each document's row as the model has it, the names of its cells that are ours to write, and its memory."""
        for source in self.sources:
            file, row, names = text_of(source.name), {FILE: source.name}, []
            earlier = self._memory.get(file, {}) if corrections else {}
            memory: Memory = {"file": source.name, "document": self._stamps[source], "answers": {}}
            memory["unseen"], problems = list(earlier.get("unseen", ())), []
            for column in self.columns:
                cells = self._known(journal, source, column)
                if cells is None or _is_theirs(corrections, file, column):
                    memory["document"] = earlier.get("document", memory["document"])
                    problems += [cells["caveat"]] if cells else []
                    continue
                memory["answers"][self._key(source, column)] = cells
                row |= {name: cells[name] for name in column.cells}
                names += column.cells
                problems += [cells["caveat"], cells[PROBLEM]]
                if corrections and corrections.is_checked(file) and column.name not in memory["unseen"]:
                    memory["unseen"].append(column.name)
            problems += [_CHANGED] * (memory["document"] != self._stamps[source])
            row[PROBLEM] = "; ".join(filter(None, dict.fromkeys([*problems, *self._notes]))) or None  # type: ignore[assignment]
            names = [name for name in (*names, PROBLEM) if not (corrections and corrections.is_changed(file, name))]
            memory["cells"] = earlier.get("cells", {}) | {name: row[name] for name in names}
            yield row, names, memory

    def _write(self, journal: Journal) -> int:
        """Returns how many corrected cells it has kept. The table is read again, as it may be open in a spreadsheet."""
        digest = self.table.exists() and file_digest(self.table)
        corrections, remembered, kept = self._corrections(), None, 0

        def may_go(path: Path) -> bool:
            return is_ours(path) if corrections is None else file_digest(path) == digest

        with self.guard.replacing(self.table, may_go=may_go) as new:
            if corrections is None:
                write_table(new, header_of(self.columns), (row for row, _, _ in self._rows(journal, None)), self._style)
            else:
                sheet = corrections.sheet
                kept = sum(corrections.is_changed(file, own.name, own) for file in sheet.rows for own in self.columns)
                rows, gone = list(self._rows(journal, corrections)), sheet.rows.keys() - map(text_of, self._paths)
                remembered = [memory for _, _, memory in rows] + [
                    self._memory[file] for file in gone & self._memory.keys()
                ]
                for row, names, _ in rows:
                    sheet.set(row, names, self._style)
                for file in gone & self._memory.keys():
                    if not corrections.is_changed(file, PROBLEM):
                        sheet.set({FILE: file, PROBLEM: _GONE}, [PROBLEM], self._style)
                        self._memory[file]["cells"][PROBLEM] = _GONE
                sheet.save(new)
            memory_of(self.table).unlink(missing_ok=True)  # beside the new table, the old one would see corrections
        write_memory(
            self.table, remembered or (own for _, _, own in self._rows(journal, None)), corrections is not None
        )
        return kept

    def _style(self, row: Mapping[str, Any], name: str) -> Styled:
        if name == FILE:
            path = self._paths.get(row[FILE], "")
            target = os.path.relpath(path, self.table.parent) if path and is_document(Path(path)) else None
            return Styled(None, link=target and quote(os.fsencode(target)))
        confidence = row.get(f"{name}_confidence")
        lowest = min(confidence, default=None) if isinstance(confidence, list) else confidence
        is_flagged = f"{name}: " in (row.get(PROBLEM) or "")
        return Styled(
            None, is_shaded=f"{name}_confidence" in row and (lowest is None or lowest < DOUBTFUL or is_flagged)
        )


def _is_theirs(corrections: Corrections | None, file: str, column: Column) -> bool:
    """Whether a person has changed that value, or has checked it."""
    return corrections is not None and file in corrections.sheet.rows and corrections.is_label(file, column)


def _blank(column: Column) -> Cells:
    return {name: [] if column.several else None for name in column.cells} | {PROBLEM: ""}
