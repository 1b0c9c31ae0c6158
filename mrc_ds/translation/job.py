"""Translates a data set with a model, over all ranks. The same command resumes it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mrc_ds.data.examples import Example
from mrc_ds.language_models.endpoint import Endpoint
from mrc_ds.settings.generation import CONCURRENCY, TIMEOUT
from mrc_ds.system import ranks
from mrc_ds.system.devices import advising_on_memory
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import shared_model_folder
from mrc_ds.system.journal import discard, work_through
from mrc_ds.translation.by_endpoint import ChatTranslator, pieces_of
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
    endpoint: str | None = None,
    concurrency: int = CONCURRENCY,
    timeout: float = TIMEOUT,
    dry_run: bool = False,
) -> dict[str, int] | None:
    """`inputs` are the files from which the examples have just been read, with the options `reading`.

    A dry run gives what an endpoint would be asked.
    """
    if dry_run and not endpoint:
        raise UserError("--dry_run counts the requests to an --endpoint.")
    if endpoint and (num_beams or revision):
        raise UserError("--num_beams and --model_revision are for a model that runs here, and not for an --endpoint.")
    chat = ChatTranslator(Endpoint(model, endpoint, concurrency, timeout), source, target) if endpoint else None
    if batch_size < 1 or (num_beams is not None and num_beams < 1):
        raise UserError("--batch_size and --num_beams must be at least 1.")
    if ranks.size() > 1:
        ranks.join()
    pinned = {"revision": revision} if revision else {}
    record = provenance(examples, model, source, target, num_beams=num_beams, **pinned)
    corpus = Output(output, "translation", record, input_digests(inputs, reading or {}), overwrite)
    # A journal is keyed by each piece's own text, so it stays true however the data or the cuts have changed.
    folder_of_journal = corpus.journal([model, source, target, num_beams, *pinned.values()])
    if chat and dry_run:
        known = known_translations(corpus, examples)
        pieces = [piece for text in distinct_texts(examples) if text not in known for piece in pieces_of(text)]
        return chat.model.cost(chat.prompts(pieces), folder_of_journal)
    with ranks.held_by_main(corpus.lock):
        known = ranks.on_main(lambda: known_translations(corpus, examples))
        left = [text for text in distinct_texts(examples) if text not in known]
        # An endpoint may have left some texts out of a file that is otherwise finished. They are asked for again.
        if not (chat and known and left) and ranks.on_main(corpus.finished):
            return None
        if chat:
            texts = known | chat.translate(left, folder_of_journal, len(known))
        else:
            folder = str(shared_model_folder(model, revision))
            translator = Translator(
                folder, source, target, device=ranks.device(), num_beams=num_beams, trust_remote_code=trust_remote_code
            )
            texts = known | _translated_here(translator, left, batch_size, folder_of_journal)

        def finish() -> None:
            whole = [own for own in examples if all(text in texts for text in filter(None, own.texts))]
            corpus.write(corpus_data(whole, texts))
            discard(folder_of_journal)

        ranks.on_main(finish)
    log.info("Wrote %s.", output)
    return None


def _translated_here(translator: Translator, texts: Sequence[str], batch_size: int, journal: Path) -> dict[str, str]:
    """Only rank 0 gets them."""
    split = {text: translator.pieces(text) for text in texts}
    batches = translator.batches((piece for pieces in split.values() for piece in pieces), batch_size)
    doing = f"Translating {translator.source} to {translator.target}"
    with advising_on_memory(doing):
        done = work_through(batches, translator.translate_batch, journal, doing, "characters", len)
    return {text: translator.joined(pieces, done) for text, pieces in split.items()} if ranks.is_main() else {}
