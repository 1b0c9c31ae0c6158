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
from mrc_ds.settings.groups import LABEL_RULES, DataSettings
from mrc_ds.system.errors import UserError
from mrc_ds.system.values import UNNAMED

log = logging.getLogger(__name__)


class Questions(NamedTuple):
    train: list[Example]  # the labelled ones, and then those of --unlabelled_file
    validation: dict[str, list[Example]]  # the first is the main one
    test: dict[str, list[Example]]
    skipped: list[BadRecord]


def read_questions(settings: DataSettings, seed: int, *, translations: bool, translation_labels: bool) -> Questions:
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
        train, validation[UNNAMED] = hold_out(train, settings.validation_fraction, seed)
    if settings.label_rules < LABEL_RULES:
        log.warning(
            "This run keeps the first label rules, which may place an answer inside a word and train a blank one as "
            "none. For the current rules, start a run with --label_rules %d.",
            LABEL_RULES,
        )
        train = list(map(_with_first_label_only, train))
    test = {name: read((path,), Use.PREDICT) for name, path in settings.test_files.items()}
    translate(list(test.values()), settings.test_translations)
    if unlabelled:
        held_out = validation[UNNAMED] if settings.validation_fraction else []
        train += _new_questions(unlabelled, [train, *validation.values(), *test.values()], held_out)
        if not train:
            raise UserError(
                "Every question of --unlabelled_file is also one that is scored, so none is left to train on."
            )
    train = train[: math.ceil(len(train) * settings.train_fraction)][: settings.max_train_samples]
    validation = {name: examples[: settings.max_eval_samples] for name, examples in validation.items()}
    _warn_of_leaks(train, validation | test)
    return Questions(train, validation, test, skipped)


def _new_questions(unlabelled: list[Example], sets: list[list[Example]], held_out: list[Example]) -> list[Example]:
    """People's unlabelled questions often include the ones that they went on to label. A teacher's answer to those
    would flatter a score or dilute a label, so they are left out, and so is any on a passage that is held out."""

    def plain(text: str) -> str:
        return "".join(text.casefold().split())

    labelled = {(plain(e.question), plain(e.context)) for examples in sets for e in examples if e.is_scored}
    passages = {plain(e.context) for e in held_out}
    new = [
        replace(e, translation_references={})
        for e in unlabelled
        if (plain(e.question), passage := plain(e.context)) not in labelled and passage not in passages
    ]
    if len(new) < len(unlabelled):
        log.info(
            "%d of the %d unlabelled questions are left out, as they have a label in another set%s.",
            *(len(unlabelled) - len(new), len(unlabelled), " or ask about a held-out passage" * bool(held_out)),
        )
    return new


def _with_first_label_only(example: Example) -> Example:
    """Under the first label rules, a window that holds only a further reference has no answer."""
    translated = {language: references[:1] for language, references in example.translation_references.items()}
    return replace(example, references=(example.label,) if example.label else (), translation_references=translated)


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


def _warn_of_leaks(train: list[Example], evaluated: dict[str, list[Example]]) -> None:
    seen = {(example.question, example.context) for example in train}
    for name, examples in evaluated.items():
        if leaked := [example.id for example in examples if (example.question, example.context) in seen]:
            log.warning(
                "%d of the %d questions of the set %s are also in the training data, so its scores flatter the model. "
                "The first is %s.",
                *(len(leaked), len(examples), name, leaked[0]),
            )
