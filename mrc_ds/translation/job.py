"""Translates a data set with a model, over all ranks. The same command resumes it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mrc_ds.data.examples import Example
from mrc_ds.system import ranks
from mrc_ds.system.devices import advising_on_memory
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import shared_model_folder
from mrc_ds.system.journal import work_through
from mrc_ds.translation.corpus import (
    Output,
    corpus_data,
    distinct_texts,
    input_digests,
    known_translations,
    provenance,
)
from mrc_ds.translation.translator import Translator

log = logging.getLogger(__name__)


def translate_examples(
    examples: Sequence[Example],
    output: Path,
    *,
    model: str,
    source: str,
    target: str,
    revision: str | None = None,
    batch_size: int = 32,
    num_beams: int | None = None,
    trust_remote_code: bool = False,
    inputs: Sequence[str | Path] = (),
    reading: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """`inputs` are the files from which the examples have just been read, with the options `reading`."""
    if batch_size < 1 or (num_beams is not None and num_beams < 1):
        raise UserError("--batch_size and --num_beams must be at least 1.")
    if ranks.size() > 1:
        ranks.join()
    pinned = {"revision": revision} if revision else {}
    record = provenance(examples, model, source, target, num_beams=num_beams, **pinned)
    corpus = Output(output, "translation", record, input_digests(inputs, reading or {}), overwrite)
    # A journal is keyed by each piece's own text, so it stays true however the data or the cuts have changed.
    folder_of_journal = corpus.journal([model, source, target, num_beams, *pinned.values()])
    with ranks.held_by_main(corpus.lock):
        if ranks.on_main(corpus.finished):
            return
        known = ranks.on_main(lambda: known_translations(corpus, examples))
        folder = str(shared_model_folder(model, revision))
        translator = Translator(
            folder, source, target, device=ranks.device(), num_beams=num_beams, trust_remote_code=trust_remote_code
        )
        split = {text: translator.pieces(text) for text in distinct_texts(examples) if text not in known}
        batches = translator.batches((piece for pieces in split.values() for piece in pieces), batch_size)
        doing = f"Translating {source} to {target}"
        with advising_on_memory(doing):
            done = work_through(batches, translator.translate_batch, folder_of_journal, doing, "characters", len)

        def finish() -> None:
            texts = known | {text: translator.joined(pieces, done) for text, pieces in split.items()}
            corpus.write(corpus_data(examples, texts))
            done.discard()

        ranks.on_main(finish)
    log.info("Wrote %s.", output)
