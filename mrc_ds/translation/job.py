"""Translates a data set with a model, over all ranks. The same command resumes it."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mrc_ds.data.examples import Example
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import locked, value_digest
from mrc_ds.system.hub import shared_model_folder
from mrc_ds.translation.corpus import distinct_texts, is_written, provenance, write_corpus
from mrc_ds.translation.journal import discard, read_journals, work_through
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
    with ranks.held_by_main(lambda: locked(output.with_name(f".{output.name}.lock"))):
        if ranks.on_main(lambda: is_written(output, record)):
            log.info("%s is finished.", output)
            return
        folder = str(shared_model_folder(model))
        options = {"device": ranks.device(), "num_beams": num_beams, "trust_remote_code": trust_remote_code}
        translator = Translator(folder, source, target, **options)  # type: ignore[arg-type]
        split = {text: translator.pieces(text) for text in distinct_texts(examples)}
        batches = translator.batches((piece for pieces in split.values() for piece in pieces), batch_size)
        work_through(batches, translator.translate_batch, journals, f"Translating {source} to {target}", "sentences")

        def finish() -> None:
            done = read_journals(journals)
            write_corpus(
                output, examples, {text: translator.joined(pieces, done) for text, pieces in split.items()}, record
            )
            discard(journals)

        ranks.on_main(finish)
    log.info("Wrote %s.", output)
