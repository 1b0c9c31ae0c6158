"""`mrc-ds align`: writes a translation with the labels of its original, over all ranks. The same command resumes it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mrc_ds.data.entries import texts_digest
from mrc_ds.data.examples import Example
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.reading.translations import join_translations
from mrc_ds.settings.groups import Precision
from mrc_ds.system import ranks
from mrc_ds.system.devices import advising_on_memory
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import value_digest
from mrc_ds.system.hub import shared_model_folder
from mrc_ds.system.journal import discard, work_through
from mrc_ds.translation.corpus import Output, input_digests

log = logging.getLogger(__name__)

DEFAULT_MODEL = "google-bert/bert-base-multilingual-cased"
MIN_CONFIDENCE = 0.3
_NAME = "translation"  # stands where a language would


def align_files(
    labelled: Sequence[str | Path],
    translation: Path,
    output: Path,
    *,
    model: str = DEFAULT_MODEL,
    revision: str | None = None,
    min_confidence: float = MIN_CONFIDENCE,
    batch_size: int = 32,
    precision: Precision | None = None,
    max_samples: int | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Returns the counts of the questions kept and dropped. `reading` has the options of `read_files`."""
    if batch_size < 1 or not 0 <= min_confidence <= 1:
        raise UserError("--batch_size must be at least 1, and --min_confidence from 0 to 1.")
    examples = read_pairs(labelled, translation, **reading)[:max_samples]
    translated = {example.id: example for example in examples if example.translations}
    record = {"model": model, "min_confidence": min_confidence, "data": labels_digest(examples)}
    record |= {"revision": revision} if revision else {}
    corpus = Output(output, "alignment", record, input_digests([*labelled, translation], reading), overwrite)
    if ranks.size() > 1:
        ranks.join()
    with ranks.held_by_main(corpus.lock):
        if stored := ranks.on_main(corpus.finished):
            return dict(stored.get("counts", {}))
        from mrc_ds.translation.carried_labels import Labeller

        folder = shared_model_folder(model, revision)
        labeller = Labeller(folder, ranks.device(), batch_size, trust_remote_code, precision)

        def work(ids: list[str]) -> dict[str, Any]:
            pairs = [(translated[id], translated[id].translations[_NAME].context) for id in ids]
            return dict(zip(ids, labeller.labels(pairs, min_confidence), strict=True))

        batches = _batches(list(translated.values()), batch_size)
        with advising_on_memory("Aligning"):
            done = work_through(batches, work, corpus.journal(record), "Aligning", "questions")

        def finish() -> dict[str, Any]:
            found = _write(corpus, examples, done)
            discard(done.folder)
            return found

        counts = ranks.on_main(finish)
    log.info("Wrote %s: %s.", output, ", ".join(f"{count} {fate}" for fate, count in counts.items()))
    return counts


def read_pairs(labelled: Sequence[str | Path], translation: Path, **reading: Any) -> list[Example]:
    examples = read_files(labelled, Use.TRAIN, **reading).examples
    join_translations([examples], {_NAME: str(translation)}, **reading)
    return examples


def labels_digest(pairs: Sequence[Example]) -> str:
    """Of all that carried labels depend on: the texts on both sides, and the original's labels."""
    return value_digest([example.to_row() for example in pairs])


def _batches(examples: Sequence[Example], size: int) -> list[list[str]]:
    """The questions of about `size` passages, originals and translations together. A passage is in one batch alone."""
    by_passage: dict[str, list[str]] = {}
    for example in examples:
        by_passage.setdefault(example.context, []).append(example.id)
    groups, step = list(by_passage.values()), max(size // 2, 1)
    return [[id for group in groups[start : start + step] for id in group] for start in range(0, len(groups), step)]


def _write(corpus: Output, examples: Sequence[Example], labels: Mapping[str, Any]) -> dict[str, Any]:
    """SQuAD 2.0's layout, with the original's ids and titles."""
    record = corpus.record
    passages: dict[tuple[str, str], list[dict[str, Any]]] = {}
    counts = {"kept": 0, "unsure": 0, "untranslated": len(examples) - len(labels)}
    for example in (example for example in examples if example.id in labels):
        references, confidence = labels[example.id]
        if not (confidence > 0 and confidence >= record["min_confidence"]):  # which NaN fails too
            counts["unsure"] += 1
            continue
        counts["kept"] += 1
        question, context = example.translations[_NAME]
        answers = [{"text": text, "answer_start": start} for text, start in references]
        row = {"id": example.id, "question": question, "answers": answers, "is_impossible": not answers}
        if example.has_parts and len(answers) > 1:
            row["answer_parts"] = [len(answers)]
        row["original"] = texts_digest(example.question, example.context)  # by which pairing is checked
        passages.setdefault((example.article, context), []).append(row | {"label_confidence": round(confidence, 4)})
    if not counts["kept"]:
        raise UserError(
            f"None of the {counts['unsure']} labels is sure enough. Check that the file translates this data, "
            f"and that {record['model']} knows both languages, or lower --min_confidence."
        )
    data = [
        {"title": title, "paragraphs": [{"context": context, "qas": qas}]} for (title, context), qas in passages.items()
    ]
    corpus.write(data, counts=counts)
    return counts
