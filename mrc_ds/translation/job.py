"""Translates a data set with a model, over all ranks. Each finished batch goes to a journal, so a kill loses none."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from mrc_ds.data.examples import Example
from mrc_ds.system import ranks, signals
from mrc_ds.system.errors import Failure, UserError
from mrc_ds.system.files import json_line, locked, read_journal, remove, value_digest
from mrc_ds.system.hub import shared_model_folder
from mrc_ds.system.logs import progress
from mrc_ds.translation.corpus import distinct_texts, is_written, provenance, write_corpus
from mrc_ds.translation.translator import Translator

log = logging.getLogger(__name__)


def translate_examples(
    examples: Sequence[Example],
    output: Path,
    *,
    model: str,
    source: str,
    target: str,
    batch_size: int = 32,
    num_beams: int | None = None,
    trust_remote_code: bool = False,
) -> None:
    if batch_size < 1 or (num_beams is not None and num_beams < 1):
        raise UserError("--batch_size and --num_beams must be at least 1.")
    if ranks.size() > 1:
        ranks.join()
    record = provenance(examples, model, source, target, num_beams=num_beams)
    parts = output.with_name(f"{output.name}.parts")
    journals = parts / value_digest([model, source, target, num_beams])[:12]
    with signals.deferred(), ranks.held_by_main(lambda: locked(output.with_name(f".{output.name}.lock"))):
        if ranks.on_main(lambda: is_written(output, record)):
            log.info("%s is finished.", output)
            return
        folder = str(shared_model_folder(model))
        options = {"device": ranks.device(), "num_beams": num_beams, "trust_remote_code": trust_remote_code}
        translator = Translator(folder, source, target, **options)  # type: ignore[arg-type]
        split = {text: translator.pieces(text) for text in distinct_texts(examples)}
        batches = translator.batches((piece for pieces in split.values() for piece in pieces), batch_size)
        try:
            _translate_missing(translator, batches, journals)
        except torch.OutOfMemoryError:
            raise Failure("Out of memory while translating. Lower --batch_size; finished work is kept.") from None

        def finish() -> None:
            done = _read_journals(journals)
            write_corpus(
                output, examples, {text: translator.joined(pieces, done) for text, pieces in split.items()}, record
            )
            remove(parts)

        ranks.on_main(finish)
    log.info("Wrote %s.", output)


def _read_journals(folder: Path) -> dict[str, str]:
    rows = (row for path in sorted(folder.glob("*.jsonl")) for row in read_journal(path))
    return {piece: text for row in rows for piece, text in row.items()}


def _translate_missing(translator: Translator, batches: list[list[str]], journals: Path) -> None:
    done = ranks.on_main(lambda: set(_read_journals(journals)))
    missing = [left for batch in batches if (left := [piece for piece in batch if piece not in done])]
    total, left_over = sum(map(len, batches)), sum(map(len, missing))
    log.info(
        "Translating %s to %s: %d of %d sentences are left.", translator.source, translator.target, left_over, total
    )
    journals.mkdir(parents=True, exist_ok=True)
    with (
        (journals / f"rank-{ranks.rank()}.jsonl").open("a", encoding="utf-8") as journal,
        progress("translating", total, "sentences", total - left_over) as advance,
    ):
        journal.write("\n")  # ends a line that a kill has torn
        for start in range(0, len(missing), ranks.size()):
            turn = missing[start : start + ranks.size()]
            for batch in turn[ranks.rank() : ranks.rank() + 1]:
                journal.write(json_line(translator.translate_batch(batch)))
                journal.flush()
                os.fsync(journal.fileno())
            signals.stop_if_asked()  # also the point at which all ranks have written this turn
            advance(sum(map(len, turn)))
