"""One side of a parallel corpus: the texts that go into it, and the file that holds it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mrc_ds.data.examples import Example
from mrc_ds.data.formats.detect import CORPUS_FORMAT
from mrc_ds.data.listing import texts_digest
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import read_stored_json, value_digest, write_json


def distinct_texts(examples: Sequence[Example]) -> list[str]:
    """Each passage and question once, in the order of the data."""
    return list(dict.fromkeys(text for example in examples for text in (example.context, example.question) if text))


def provenance(examples: Sequence[Example], model: str, source: str, target: str, **options: Any) -> dict[str, Any]:
    data = value_digest([(example.id, example.question, example.context) for example in examples])
    return {"model": model, "source": source, "target": target, **options, "data": data}


def is_written(path: Path, record: Mapping[str, Any]) -> bool:
    """Whether this very corpus is there already."""
    try:
        return bool(read_stored_json(path)["translation"] == record)
    except (UserError, KeyError, TypeError):
        return False


def write_corpus(path: Path, examples: Sequence[Example], done: Mapping[str, str], record: Mapping[str, Any]) -> None:
    """SQuAD's layout, with the same ids and no answers. `original` is the digest of the texts that were translated."""
    questions: dict[str, list[dict[str, str]]] = {}
    for example in examples:
        original = texts_digest(example.question, example.context)
        question = {"id": example.id, "question": done.get(example.question, ""), "original": original}
        questions.setdefault(example.context, []).append(question)
    data = [{"paragraphs": [{"context": done[context], "qas": qas}]} for context, qas in questions.items()]
    write_json(path, {"format_version": CORPUS_FORMAT, "translation": record, "data": data})
