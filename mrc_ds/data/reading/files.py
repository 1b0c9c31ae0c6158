"""Reads examples from users' files, and accounts for every record that is mended or bad."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.data.entries import Entry, Listed, Listing, free_id
from mrc_ds.data.examples import Example, Reference
from mrc_ds.data.formats.columns import Columns
from mrc_ds.data.formats.detect import file_records
from mrc_ds.data.formats.objects import records_of
from mrc_ds.data.formats.output import write_examples
from mrc_ds.data.formats.records import Record
from mrc_ds.data.offsets import is_blank
from mrc_ds.data.reading.labels import has_answer, mark_yes_and_no, settle_labels
from mrc_ds.data.reading.parts import as_one_answer, grouped, missing_part, refuse_parts, stated_places
from mrc_ds.data.reading.repairs import Mender, identifier
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.files import write_json_lines

log = logging.getLogger(__name__)

_BLANK, _UNLABELLED = "its answer is blank", "it has not been labelled"


class Use(Enum):
    """What the examples are for decides what is wrong with one, and whether a skipped one stays."""

    TRAIN = auto()  # needs answers; a skipped record is left out
    VALIDATE = auto()  # needs answers; a skipped record still counts
    PREDICT = auto()  # needs no answers; a skipped record still counts
    SCORE = auto()  # needs answers, which need not be in the passage; a skipped record still counts
    CONVERT = auto()  # needs no answers; a skipped record is left out
    TRANSLATE = auto()  # answers are ignored; a skipped record is left out
    PAIR = auto()  # a translation: its answers are kept, but a fault in them only leaves it unlabelled


class _Rules(NamedTuple):
    """How one file is read."""

    use: Use
    on_bad_record: str
    blank_is_no_answer: bool | None
    several_answers: bool | None


class BadRecord(NamedTuple):
    file: str
    place: str
    id: str
    cause: str
    record: dict[str, Any]

    @property
    def name(self) -> str:
        return f"question {self.id}" + (f" ({self.place})" if self.place else "")

    def __str__(self) -> str:
        return f"{self.file}, {self.name}: {self.cause}."


@dataclass
class Reading:
    examples: list[Example] = field(default_factory=list)
    mended: Counter[str] = field(default_factory=Counter)
    bad: list[BadRecord] = field(default_factory=list)
    files: list[Listing] = field(default_factory=list)

    def write(self, path: Path) -> None:
        """In the format that the path's suffix names. Skipped records go to a file beside it."""
        write_examples(path, self.examples)
        if self.bad:
            write_json_lines(path.with_name(f"{path.name}.skipped.jsonl"), (record._asdict() for record in self.bad))


def read_files(
    paths: Sequence[str | Path],
    use: Use,
    *,
    on_bad_record: str = "error",
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    blank_is_no_answer: bool | None = None,
    several_answers: bool | None = None,
) -> Reading:
    """Several files are one set. An id that an earlier file has taken gets its file's name in front.

    A blank answer means that nobody has labelled the question, unless `blank_is_no_answer`.
    Listed answers are alternatives, or with `several_answers`, the parts of one. If that is False, no answer has parts.
    """
    whole, rules = Reading(), _Rules(use, on_bad_record, blank_is_no_answer, several_answers)
    taken: set[str] = set()
    for path in map(Path, paths):
        names = Columns(columns)
        part = _read(file_records(path, encoding, names), str(path), rules, names)
        for example in part.examples:
            id = free_id(example.id, path.name, taken)
            if id != example.id:
                whole.mended["id taken by an earlier file: prefixed"] += 1
            whole.examples.append(example if id == example.id else replace(example, id=id))
        whole.mended += part.mended
        whole.bad += part.bad
        whole.files += part.files
    return whole


def require_some_answer(examples: Sequence[Example], name: str) -> None:
    """Refuses a training set from which a reader could only learn to say nothing."""
    if not any(example.label for example in examples):
        raise UserError(
            f"None of the {len(examples)} questions in {name} has an answer, so there is nothing to learn from. "
            "See how it is read with `mrc-ds inspect`, and name the column of answers with --columns answer=NAME."
        )


def open_dataset(name: str, config: str | None) -> Any:
    """The splits of a `datasets` data set."""
    import datasets

    try:
        saved = (Path(name) / "dataset_dict.json").exists()
        splits = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, config)
    except Exception as error:  # it raises many kinds, for causes that are all the user's to mend
        raise UserError(f"--dataset_name {name} cannot be loaded: {first_line(error)}") from None
    if "train" not in splits:
        raise UserError(f"--dataset_name {name} has no train split, only {', '.join(splits)}.")
    return splits


def read_rows(
    rows: Iterable[Any],
    name: str,
    use: Use,
    on_bad_record: str,
    columns: Mapping[str, str] | None = None,
    blank_is_no_answer: bool | None = None,
    several_answers: bool | None = None,
) -> Reading:
    names = Columns(columns)
    records = (record for number, row in enumerate(rows, 1) for record in records_of(row, f"row {number}", names))
    rules = _Rules(use, on_bad_record, blank_is_no_answer, several_answers)
    return _read(records, name, rules, names)


def _read(records: Iterable[Record], name: str, rules: _Rules, columns: Columns) -> Reading:
    listed, use = list(records), rules.use
    for record in listed if rules.several_answers is False else ():
        refuse_parts(record)
    labelled = _check_fields(listed, name, use, columns)
    settle_labels(listed, labelled, blank_is_none=bool(rules.blank_is_no_answer))
    mark_yes_and_no(listed)
    file = Listing(name, translation=listed[0].translation)
    mender, bad = Mender(), []
    entries: dict[str, tuple[Example, Record, str | None]] = {}
    stated: dict[str, set[Reference]] = {}
    for number, (record, id) in enumerate(zip(listed, _ids(listed), strict=True), 1):
        example, fault = mender.example(record, id, f"{name}, question {id}")
        if rules.several_answers:
            stated.setdefault(id, set()).update(stated_places(example, record))
        example = grouped(example, record)
        if id in entries:
            first, first_record, first_fault = entries[id]
            if (first.question, first.context) == (example.question, example.context) and not (fault or first_fault):
                first_record.label_fault = first_record.label_fault or record.label_fault
                entries[id] = _merged(first, example), first_record, None
                mender.counts["question repeated: answers merged"] += 1
                continue
            fault = f"another question has the same id ({first_record.place})"
            id = f"{id}#{len(entries) + 1}"
        original = str(record.original) if record.translation and record.original else None
        entry = Entry(id, example.question, example.context, number, bool(identifier(record.id)), original)
        file.entries += [entry] * (not fault)
        entries[id] = replace(example, id=id, listed=Listed(file, entry)), record, fault

    examples = []
    for example, record, fault in entries.values():
        if rules.several_answers:  # only now, as a table may have a row for each part
            example = as_one_answer(example, record, stated.get(example.id, set()))
        judged = labelled and use is not Use.PAIR
        if cause := fault or ((record.label_fault or _answer_fault(example, record, use)) if judged else None):
            bad.append(BadRecord(name, record.place, identifier(record.id) or example.id, cause, example.to_row()))
        elif record.blank and not example.references:
            mender.counts[f"blank answer: read as {'not labelled' if example.references is None else 'no answer'}"] += 1
        if not cause or _still_counts(cause, use):
            label_is_bad = bool(cause and judged and record.label_fault and example.references is None)
            examples.append(replace(example, label_is_bad=True) if label_is_bad else example)
    reading = Reading(examples, mender.counts, bad, [file])
    _account(reading, name, use, rules.on_bad_record)
    return reading


def _check_fields(records: list[Record], name: str, use: Use, columns: Columns) -> bool:
    """Refuses a file that lacks a whole field. Returns whether it has labels that `use` reads."""
    keys = next((record.keys for record in records if record.keys), ())
    advice = columns.advice(keys) if keys else "See docs/data.md."
    if not any(record.question is not None and record.context is not None for record in records):
        lacks = "context" if any(record.question is not None for record in records) else "question"
        raise UserError(f"{name} holds no question with a passage: no record has a {lacks}. {advice}")
    empty = sum(isinstance(record.question, str) and is_blank(record.question) for record in records)
    if empty > len(records) / 2:  # a public set has the odd one
        raise UserError(f"{name}: {empty} of its {len(records)} questions are empty. {advice}")
    labelled = use is not Use.TRANSLATE and any(
        record.marked_unanswerable or record.label_fault or has_answer(record) for record in records
    )
    if not labelled and use in (Use.TRAIN, Use.VALIDATE, Use.SCORE):
        raise UserError(
            f"{name} has no answers. Such a file is only for `mrc-ds predict`, --test_file and --unlabelled_file. "
            + advice
        )
    columns.check_absent(name)
    return labelled


def _ids(records: list[Record]) -> list[str]:
    """A record with no id gets its number in the file."""
    given = [identifier(record.id) for record in records]
    prefix = "record-" if any(given) else ""
    return [id or f"{prefix}{number}" for number, id in enumerate(given, 1)]


def _merged(first: Example, second: Example) -> Example:
    if first.references is None or second.references is None:
        return second if first.references is None else first
    known = first.answers
    return first.with_answers([*known, *(answer for answer in second.answers if answer not in known)])


def _answer_fault(example: Example, record: Record, use: Use) -> str | None:
    if example.references is None:
        return None if use in (Use.PREDICT, Use.CONVERT) else _BLANK if record.blank else _UNLABELLED
    if example.references and example.label is None and use is not Use.SCORE:
        text = next(reference.text for reference in example.references if reference.text)
        return f'the answer "{text[:80]}" is not in its passage' + ", but for a part of a number" * (
            text in example.context
        )
    if use is not Use.SCORE and (part := missing_part(example)):
        return f'the part "{part.text[:80]}" of its answer is not in its passage'
    return None


def _still_counts(cause: str, use: Use) -> bool:
    """Whether a skipped record stays in its set. One that nobody has labelled has nothing to be scored against."""
    return use in (Use.VALIDATE, Use.PREDICT, Use.SCORE) and cause not in (_BLANK, _UNLABELLED)


def _refusal(bad: list[BadRecord]) -> str:
    faulty = [record for record in bad if record.cause != _BLANK]
    lines = [str(record) for record in faulty[:5]]
    if len(faulty) > 5:
        lines.append(f"… and {len(faulty) - 5} more, which `mrc-ds inspect` lists.")
    if faulty:
        lines.append(f"Fix {'the records' if len(faulty) > 1 else 'the record'}, or pass --on_bad_record skip.")
    if blank := [record.name for record in bad if record.cause == _BLANK]:
        more = f" and {len(blank) - 20} more" * (len(blank) > 20)
        lines += [
            f"{bad[0].file}: the answer is blank for {', '.join(blank[:20])}{more}.",
            "If a blank means that the passage holds no answer, pass --blank_is_no_answer. "
            "If such rows are not labelled yet, pass --on_bad_record skip to leave them out.",
        ]
    return "\n".join(lines)


def _account(reading: Reading, name: str, use: Use, on_bad_record: str) -> None:
    bad = reading.bad
    if bad and on_bad_record == "error":
        raise UserError(_refusal(bad))
    unanswerable = sum(example.references == () for example in reading.examples)
    log.info("%s: %d questions%s.", name, len(reading.examples), f", {unanswerable} unanswerable" * bool(unanswerable))
    for mend, count in reading.mended.most_common():
        log.info("%s: %d × %s.", name, count, mend)
    for counts, fate in ((True, "still count in the scores"), (False, "are left out")):
        if records := [record for record in bad if _still_counts(record.cause, use) == counts]:
            log.warning("%d bad records %s. The first: %s", len(records), fate, records[0])
