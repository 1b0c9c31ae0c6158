"""Reads examples from users' files, and accounts for every record that is mended or bad."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.data.examples import Example
from mrc_ds.data.formats.detect import file_records
from mrc_ds.data.formats.objects import records_of
from mrc_ds.data.formats.records import Record
from mrc_ds.data.locating import is_blank
from mrc_ds.data.mending import Mender, identifier
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.files import write_json_lines

log = logging.getLogger(__name__)


class Use(Enum):
    """What the examples are for decides what is wrong with one, and whether a skipped one stays."""

    TRAIN = auto()  # needs answers; a skipped record is left out
    VALIDATE = auto()  # needs answers; a skipped record still counts
    PREDICT = auto()  # needs no answers; a skipped record still counts
    SCORE = auto()  # needs answers, which need not be in the passage; a skipped record still counts
    CONVERT = auto()  # needs no answers; a skipped record is left out
    TRANSLATE = auto()  # answers are ignored; a skipped record is left out


class BadRecord(NamedTuple):
    file: str
    place: str
    id: str
    cause: str
    record: dict[str, Any]

    def __str__(self) -> str:
        named = f"question {self.id}" + (f" ({self.place})" if self.place else "")
        return f"{self.file}, {named}: {self.cause}."


@dataclass
class Reading:
    examples: list[Example] = field(default_factory=list)
    mended: Counter[str] = field(default_factory=Counter)
    bad: list[BadRecord] = field(default_factory=list)

    def write(self, path: Path) -> None:
        """In the layout of the `datasets` library. Skipped records go to a file beside it."""
        write_json_lines(path, (example.to_row() for example in self.examples))
        write_skipped(path.with_name(f"{path.name}.skipped.jsonl"), [record._asdict() for record in self.bad])


def write_skipped(path: Path, records: list[dict[str, Any]]) -> None:
    path.unlink(missing_ok=True)
    if records:
        write_json_lines(path, records)
        log.warning("The %d bad records are listed in %s.", len(records), path)


def read_files(
    paths: Sequence[str | Path],
    use: Use,
    *,
    on_bad_record: str = "error",
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Reading:
    """Several files are one set. An id that an earlier file has taken gets its file's name in front."""
    whole = Reading()
    taken: set[str] = set()
    for path in map(Path, paths):
        part = _read(file_records(path, encoding), str(path), use, on_bad_record)
        for example in part.examples:
            id = example.id
            while id in taken:
                id = f"{path.name}:{id}"
            if id != example.id:
                whole.mended["id taken by an earlier file: prefixed"] += 1
            taken.add(id)
            whole.examples.append(example if id == example.id else replace(example, id=id))
        whole.mended += part.mended
        whole.bad += part.bad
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
    rows: Iterable[Any], name: str, use: Use, on_bad_record: str, columns: Mapping[str, str] | None = None
) -> Reading:
    records = (record for number, row in enumerate(rows, 1) for record in records_of(row, f"row {number}"))
    return _read(records, name, use, on_bad_record)


def _read(records: Iterable[Record], name: str, use: Use, on_bad_record: str) -> Reading:
    listed = list(records)
    if not any(record.question is not None and record.context is not None for record in listed):
        lacks = "context" if any(record.question is not None for record in listed) else "question"
        raise UserError(f"{name} holds no question with a passage: no record has a {lacks}. See docs/data.md.")
    labelled = use is not Use.TRANSLATE and any(map(_has_label, listed))
    if not labelled and use in (Use.TRAIN, Use.VALIDATE, Use.SCORE):
        raise UserError(f"{name} has no answers. Such a file is only for `mrc-ds predict` and --test_file.")

    mender, bad = Mender(), []
    entries: dict[str, tuple[Example, Record, str | None]] = {}
    for record, id in zip(listed, _ids(listed), strict=True):
        if not labelled:
            record.answers = None
        example, fault = mender.example(record, id, f"{name}, question {id}")
        if id in entries:
            first, first_record, first_fault = entries[id]
            if (first.question, first.context) == (example.question, example.context) and not (fault or first_fault):
                entries[id] = _merged(first, example), first_record, None
                mender.counts["question repeated: answers merged"] += 1
                continue
            fault = f"another question has the same id ({first_record.place})"
            example = replace(example, id=f"{id}#{len(entries) + 1}")
        entries[example.id] = example, record, fault

    examples = []
    for example, record, fault in entries.values():
        if cause := fault or (_answer_fault(example, use) if labelled else None):
            bad.append(BadRecord(name, record.place, identifier(record.id) or example.id, cause, example.to_row()))
        if not cause or use in (Use.VALIDATE, Use.PREDICT, Use.SCORE):
            examples.append(example)
    reading = Reading(examples, mender.counts, bad)
    _account(reading, name, use, on_bad_record)
    return reading


def _has_label(record: Record) -> bool:
    return record.marked_unanswerable or any(not is_blank(answer.text) for answer in record.answers or [])


def _ids(records: list[Record]) -> list[str]:
    """A record with no id gets its number in the file."""
    given = [identifier(record.id) for record in records]
    prefix = "record-" if any(given) else ""
    return [id or f"{prefix}{number}" for number, id in enumerate(given, 1)]


def _merged(first: Example, second: Example) -> Example:
    if first.references is None or second.references is None:
        return second if first.references is None else first
    further = tuple(reference for reference in second.references if reference not in first.references)
    return replace(first, references=first.references + further)


def _answer_fault(example: Example, use: Use) -> str | None:
    if example.references is None:
        return None if use in (Use.PREDICT, Use.CONVERT) else "it has not been labelled"
    if example.references and example.label is None and use is not Use.SCORE:
        text = next(reference.text for reference in example.references if reference.text)
        return f'the answer "{text[:80]}" is not in its passage'
    return None


def _account(reading: Reading, name: str, use: Use, on_bad_record: str) -> None:
    bad = reading.bad
    if bad and on_bad_record == "error":
        more = f"\n… and {len(bad) - 5} more, which `mrc-ds inspect` lists." if len(bad) > 5 else ""
        them = "the records" if len(bad) > 1 else "the record"
        raise UserError("\n".join(map(str, bad[:5])) + f"{more}\nFix {them}, or pass --on_bad_record skip.")
    unanswerable = sum(example.references == () for example in reading.examples)
    log.info("%s: %d questions%s.", name, len(reading.examples), f", {unanswerable} unanswerable" * bool(unanswerable))
    for mend, count in reading.mended.most_common():
        log.info("%s: %d × %s.", name, count, mend)
    if bad:
        fate = "still count in the scores" if use in (Use.VALIDATE, Use.PREDICT, Use.SCORE) else "are left out"
        log.warning("%d bad records %s. The first: %s", len(bad), fate, bad[0])
