"""Gives each question its translations, and their labels."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mrc_ds.data.entries import Entry, Listed, Listing
from mrc_ds.data.examples import NOWHERE, YES_AND_NO, Example, Reference, Translation
from mrc_ds.data.reading.files import BadRecord, Use, read_files
from mrc_ds.data.reading.pairs import pair
from mrc_ds.system.errors import UserError

log = logging.getLogger(__name__)


def join_translations(
    sets: Sequence[list[Example]], files: Mapping[str, str], *, with_labels: bool = False, **options: Any
) -> list[BadRecord]:
    """Adds each file's language to the examples of all the sets, in place. Returns the records that it skipped.

    `with_labels` also fills `translation_references`, for each translation that has a usable label. `options` are
    those of `read_files`.
    """
    if not files:
        return []
    skipped, use = [], Use.PAIR if with_labels else Use.TRANSLATE
    listed = [_listed(examples, number) for number, examples in enumerate(sets, 1)]
    data_files = list(dict.fromkeys(file for part in listed for file, _ in part))
    for language, path in sorted(files.items()):
        reading = read_files([path], use, **options)
        skipped += reading.bad
        (translation,), translated = reading.files, {example.id: example for example in reading.examples}
        pairs = pair(data_files, translation, language)
        covered, labelled = dict.fromkeys(data_files, 0), 0
        for examples, places in zip(sets, listed, strict=True):
            for index, place in enumerate(places):
                if place in pairs and (other := translated.get(pairs[place].id)):
                    examples[index] = _joined(examples[index], language, other)
                    covered[place.file] += 1
                    labelled += language in examples[index].translation_references
        _account(translation, language, covered, sum(map(len, sets)))
        if with_labels:
            unlabelled = sum(covered.values()) - labelled
            log.info("%s: %d translations have a label of their own, and %d have none.", path, labelled, unlabelled)
    return skipped


def _listed(examples: Sequence[Example], number: int) -> list[Listed]:
    """Examples that come from no file are listed as they are."""
    rest = Listing(f"set {number}")
    places = [e.listed or Listed(rest, Entry(e.id, e.question, e.context, n)) for n, e in enumerate(examples, 1)]
    rest.entries += [entry for file, entry in places if file is rest]
    return places


def _joined(example: Example, language: str, other: Example) -> Example:
    texts = example.translations | {language: Translation(other.question, other.context)}
    labels = {key: value for key, value in example.translation_references.items() if key != language}
    if (references := _usable_references(other, example)) is not None:
        labels[language] = references
    return replace(example, translations=texts, translation_references=labels)


def _usable_references(translation: Example, example: Example) -> tuple[Reference, ...] | None:
    if not translation.references:
        # Where the question has an answer, a translation's empty one was left out, not found to be absent.
        return None if example.label else translation.references
    return tuple(ref for ref in translation.references if ref.start != NOWHERE or ref.text in YES_AND_NO) or None


def _account(translation: Listing, language: str, covered: dict[Listing, int], total: int) -> None:
    path, count = translation.name, sum(covered.values())
    if not count:
        theirs = next((entry for entry in translation.entries), None)
        ours = next((entry for file in covered for entry in file.entries), None)
        first = [repr(entry.id) if entry and entry.has_id else "missing" for entry in (theirs, ours)]
        raise UserError(
            f"{path} shares no question id with the data that it should translate: "
            f"its first id is {first[0]}, and theirs is {first[1]}. Translations are joined by id."
        )
    log.info("%s: %s covers %d of %d questions (%.1f %%).", path, language, count, total, 100 * count / total)
    for file in (file for file, questions in covered.items() if not questions):
        log.warning("%s translates no question of %s.", path, file.name)
