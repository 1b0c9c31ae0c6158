"""A run's training, validation and test questions, as its settings choose them."""

import logging
import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import xxhash

from mrc_ds.data.examples import Example
from mrc_ds.data.reading.files import BadRecord, Use, open_dataset, read_files, read_rows, require_some_answer
from mrc_ds.data.reading.translations import join_translations
from mrc_ds.runs.trained_on import text_digest
from mrc_ds.settings.groups import VALIDATION_SEED, DataSettings
from mrc_ds.system.errors import UserError
from mrc_ds.system.values import UNNAMED

log = logging.getLogger(__name__)


class Questions(NamedTuple):
    train: list[Example]  # the labelled ones, and then those of --unlabelled_file
    validation: dict[str, list[Example]]  # the first is the main one
    test: dict[str, list[Example]]
    skipped: list[BadRecord]
    negatives: int = 0  # how many questions on wrong passages have been added, at the end of `train`


def read_questions(settings: DataSettings, *, translations: bool, translation_labels: bool) -> Questions:
    skipped: list[BadRecord] = []
    splits = open_dataset(settings.dataset_name, settings.dataset_config_name) if settings.dataset_name else {}

    def read(source: tuple[str, ...] | str, use: Use) -> list[Example]:
        """Files, or the name of a split."""
        if isinstance(source, str):
            name = f"{settings.dataset_name} ({source})"
            options = {key: value for key, value in settings.reading().items() if key != "encoding"}
            reading = read_rows(splits[source], name, use, **options)
        else:
            reading = read_files(source, use, **settings.reading())
        skipped.extend(reading.bad)
        return reading.examples

    def translate(sets: list[list[Example]], files: dict[str, str], with_labels: bool = False) -> None:
        if translations and sets:
            skipped.extend(join_translations(sets, files, with_labels=with_labels, **settings.reading()))

    has_labels = settings.train_file or settings.dataset_name
    train = read(settings.train_file or "train", Use.TRAIN) if has_labels else []
    unlabelled = read(settings.unlabelled_file, Use.TRANSLATE) if settings.unlabelled_file else []
    if not (train if has_labels else unlabelled):
        raise UserError("No training question is left once the bad records are skipped.")
    if has_labels:
        require_some_answer(train, settings.dataset_name or ", ".join(settings.train_file))
    translate(list(filter(None, [train, unlabelled])), settings.train_translations, translation_labels)
    validation = {name: read((path,), Use.VALIDATE) for name, path in settings.validation_file.items()}
    if not validation and not settings.validation_fraction and "validation" in splits:
        validation[UNNAMED] = read("validation", Use.VALIDATE)
    translate(list(validation.values()), settings.validation_translations)
    if settings.validation_fraction:
        seed = VALIDATION_SEED if settings.validation_seed is None else settings.validation_seed
        train, validation[UNNAMED] = hold_out(train, settings.validation_fraction, seed)
    test = {name: read((path,), Use.PREDICT) for name, path in settings.test_files.items()}
    translate(list(test.values()), settings.test_translations)
    if unlabelled:
        scored = [example for own in (validation | test).values() for example in own if example.is_scored]
        train += _new_questions(unlabelled, train, scored)
        if not train:
            raise UserError(
                "Every question of --unlabelled_file is on a passage that is scored, so none is left to train on."
            )
    train = train[: math.ceil(len(train) * settings.train_fraction)][: settings.max_train_samples]
    validation = {name: examples[: settings.max_eval_samples] for name, examples in validation.items()}
    return Questions(train, validation, test, skipped)


def _new_questions(unlabelled: list[Example], labelled: list[Example], scored: list[Example]) -> list[Example]:
    """People's unlabelled questions often include the ones that they went on to label. A teacher's answer would dilute
    such a label. On a passage that is scored it would flatter the score, however the question is worded."""
    known = {(text_digest(e.question), text_digest(e.context)) for e in labelled}
    passages = {text_digest(e.context) for e in scored}
    new = [
        replace(e, translation_references={})
        for e in unlabelled
        if (text_digest(e.question), passage := text_digest(e.context)) not in known and passage not in passages
    ]
    if len(new) < len(unlabelled):
        log.info(
            "%d of the %d unlabelled questions are left out, as they have a label or their passage is scored.",
            *(len(unlabelled) - len(new), len(unlabelled)),
        )
    return new


def hold_out(examples: list[Example], fraction: float, seed: int) -> tuple[list[Example], list[Example]]:
    """Whole articles, or whole passages where there are no titles, until the share is reached."""
    articles: dict[str, str] = {}  # a passage that stands under two titles goes with the first
    for example in examples:
        articles.setdefault(example.context, example.article or example.context)
    sizes = Counter(articles[example.context] for example in examples)
    if len(sizes) < 2:
        raise UserError(
            "--validation_fraction holds out whole articles, and there is only one. Pass --validation_file."
        )
    held: set[str] = set()
    count = 0
    for article in sorted(sizes, key=lambda name: xxhash.xxh3_64_intdigest(name.encode(), seed))[:-1]:
        if count < fraction * len(examples):
            held.add(article)
            count += sizes[article]
    log.info("Held out %d of %d articles, with %d questions.", len(held), len(sizes), count)
    rest = [example for example in examples if articles[example.context] not in held]
    return rest, [example for example in examples if articles[example.context] in held]
