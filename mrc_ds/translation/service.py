"""For a translation service: the distinct texts go out one to a line, and come back the same way."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mrc_ds.data.examples import Example
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import write_text
from mrc_ds.system.text import read_text
from mrc_ds.translation.corpus import distinct_texts, is_written, provenance, write_corpus

log = logging.getLogger(__name__)


def export_texts(examples: Sequence[Example], path: Path) -> None:
    texts = distinct_texts(examples)
    write_text(path, "".join(" ".join(text.split()) + "\n" for text in texts))
    log.info(
        "Wrote %d texts of %d characters to %s. Translate it line for line.", len(texts), sum(map(len, texts)), path
    )


def import_texts(examples: Sequence[Example], path: Path, output: Path, source: str, target: str, model: str) -> None:
    texts = distinct_texts(examples)
    lines = [line.strip() for line in read_text(path).replace("\r", "\n").split("\n") if line.strip()]
    if len(lines) != len(texts):
        raise UserError(
            f"{path} has {len(lines)} lines of text, but the data has {len(texts)} distinct texts. "
            "It must be the translation of the --export_texts file of this data, line for line."
        )
    record = provenance(examples, model, source, target)
    is_written(output, record)
    write_corpus(output, examples, dict(zip(texts, lines, strict=True)), record)
    log.info("Wrote %s.", output)
