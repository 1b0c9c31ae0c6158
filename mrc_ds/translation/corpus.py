"""One side of a parallel corpus: the texts that go into it, and the file that holds it.

The file says how it was made and from what.
"""

import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.data.entries import texts_digest
from mrc_ds.data.examples import Example
from mrc_ds.data.formats.detect import CORPUS_FORMAT
from mrc_ds.runs.ownership import Guard, is_ours
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import file_digest, locked, read_stored_json, real, value_digest, write_json
from mrc_ds.system.outputs import free_name

log = logging.getLogger(__name__)


def distinct_texts(examples: Sequence[Example]) -> list[str]:
    """Each passage and question once, in the order of the data."""
    return list(dict.fromkeys(text for example in examples for text in (example.context, example.question) if text))


def data_digest(examples: Sequence[Example]) -> str:
    """Of all that a translation depends on, which the labels are not."""
    return value_digest([(example.id, example.question, example.context) for example in examples])


def provenance(examples: Sequence[Example], model: str, source: str, target: str, **options: Any) -> dict[str, Any]:
    return {"model": model, "source": source, "target": target, **options, "data": data_digest(examples)}


def input_digests(inputs: Sequence[str | Path], reading: Mapping[str, Any]) -> list[str]:
    """Of each file, with the options that choose what is read from it."""
    options = [reading.get("encoding"), reading.get("columns") or None]
    options += ["several answers"] if reading.get("several_answers") else []  # only then, so that stored digests hold
    return [value_digest([file_digest(Path(path)), *options]) for path in inputs]


class Stored(NamedTuple):
    """A file of `translate` or `align`, as it is now."""

    kind: str  # "translation" or "alignment"
    record: dict[str, Any]  # how it was made
    inputs: list[str] | None  # the `input_digests` of what it was made from, which earlier releases did not store
    data: Any
    edited: bool  # or not known to be as we wrote it

    @classmethod
    def open(cls, path: Path) -> "Stored | None":
        """None if there is no such file, or if it is someone else's."""
        try:
            stored = read_stored_json(path)
        except UserError:
            return None
        if not isinstance(stored, dict) or not {"format_version", "data"} <= stored.keys():
            return None
        kind = "translation" if "translation" in stored else "alignment"
        if not isinstance(stored.get(kind), dict):
            return None
        return cls(kind, stored[kind], stored.get("inputs"), stored["data"], not is_ours(path))

    def was_made_by(self, record: Mapping[str, Any], apart_from: str = "counts") -> bool:
        return all(self.record.get(key) == record.get(key) for key in {*self.record, *record} - {apart_from})


def is_corpus(path: Path) -> bool:
    return Stored.open(path) is not None


class Output:
    """The place of a file of `translate` or `align`. `record` says how this job makes it."""

    def __init__(
        self, path: Path, kind: str, record: Mapping[str, Any], inputs: Sequence[str] = (), overwrite: bool = False
    ) -> None:
        self.path, self.kind, self.record, self.inputs, self.overwrite = path, kind, record, inputs, overwrite

    def lock(self) -> AbstractContextManager[None]:
        return locked(self.path.with_name(f".{self.path.name}.lock"))

    def journal(self, key: Any) -> Path:
        """The folder for unfinished work, which may serve any job with the same `key`."""
        return self.path.with_name(f"{self.path.name}.parts") / value_digest(key)[:12]

    def finished(self) -> dict[str, Any] | None:
        """The stored record, if this very file is there already. If not, it makes sure that the file may be written."""
        stored = Stored.open(self.path)
        if stored and stored.was_made_by(self.record) and not (stored.edited and self.overwrite):
            log.info("%s is finished%s.", self.path, ", and keeps any edits made to it" if stored.edited else "")
            return stored.record
        Guard(overwrite=self.overwrite).check_files([self.path])
        return None

    def write(self, data: list[Any], **more: Any) -> None:
        """`more` joins the record. Another model's translation is copied first, as it may have been paid for."""
        earlier = Stored.open(self.path)
        is_replaced = earlier and not (earlier.edited or self.overwrite) and earlier.data != data
        if earlier and is_replaced and (model := earlier.record.get("model")) != self.record["model"]:
            kept = shutil.copy(self.path, free_name(real(self.path), "earlier"))
            log.warning("The %s that was there was made by %s. A copy is kept as %s.", self.path, model, kept)
        whole = {"format_version": CORPUS_FORMAT, self.kind: {**self.record, **more}, "inputs": list(self.inputs)}
        with Guard(overwrite=self.overwrite).replacing(self.path) as new:
            write_json(new, whole | {"data": data})


def known_translations(output: Output, examples: Sequence[Example]) -> dict[str, str]:
    """What the file holds of these texts, if it was made in the same way from an earlier state of the data."""
    stored = Stored.open(output.path)
    if not stored or stored.edited or not stored.was_made_by(output.record, apart_from="data"):
        return {}
    passages = (passage for article in stored.data for passage in article["paragraphs"])
    rows = {row["original"]: (row["question"], passage["context"]) for passage in passages for row in passage["qas"]}
    known: dict[str, str] = {}
    for example in examples:
        if found := rows.get(texts_digest(example.question, example.context)):
            known |= zip((example.question, example.context), found, strict=True)
    return known


def corpus_data(examples: Sequence[Example], done: Mapping[str, str]) -> list[Any]:
    """SQuAD's layout, with the same ids and no answers. `original` is the digest of the texts that were translated."""
    questions: dict[str, list[dict[str, str]]] = {}
    for example in examples:
        original = texts_digest(example.question, example.context)
        question = {"id": example.id, "question": done.get(example.question, ""), "original": original}
        questions.setdefault(example.context, []).append(question)
    return [{"paragraphs": [{"context": done.get(context, ""), "qas": qas}]} for context, qas in questions.items()]
