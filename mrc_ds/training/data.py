"""A run's data: its questions as cached windows, which rank 0 builds and every rank maps, and each step's batches."""

import logging
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mrc_ds import outputs
from mrc_ds.data.examples import Example, Kind, any_has_parts
from mrc_ds.data.order import TrainingOrder, hide_sources, prefetched
from mrc_ds.data.reading.parts import lists_answers
from mrc_ds.data.reading.sets import Questions, read_questions
from mrc_ds.data.windows import cache
from mrc_ds.data.windows.reach import Reach
from mrc_ds.data.windows.store import WindowStore, write_evaluation, write_training
from mrc_ds.data.windows.windower import Window, Windower
from mrc_ds.modeling.builder import ModelFolder
from mrc_ds.outputs.contract import labels_of
from mrc_ds.outputs.lookup import users_outputs
from mrc_ds.outputs.parts import Parts
from mrc_ds.runs.trained_on import digests_of, trained_on
from mrc_ds.scoring.overlap import warn_of_overlap
from mrc_ds.search.negatives import wrong_passages
from mrc_ds.settings.groups import Settings
from mrc_ds.system import ranks
from mrc_ds.system.code import code_files, source_digests
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import file_digest
from mrc_ds.system.logs import quietly
from mrc_ds.training.fingerprint import require_same_files
from mrc_ds.training.objective import windows_to_train
from mrc_ds.training.plan import model_reads_translations, reads_translation_labels, reads_translations
from mrc_ds.training.speedups.graphs import Pass
from mrc_ds.training.techniques.contract import Technique
from mrc_ds.training.techniques.lookup import named_models, technique_classes

log = logging.getLogger(__name__)

FEW_LABELS = 1000


class EvaluationSet(NamedTuple):
    name: str
    windows: WindowStore
    examples: list[Example]  # on rank 0 alone


class Sets(NamedTuple):
    train: WindowStore
    validation: list[EvaluationSet]  # the first is the main one
    test: list[EvaluationSet]
    kinds: set[Kind]  # of the answers that the labels and the techniques teach
    has_parts: bool  # whether some of them consist of several spans
    several_answers: bool | None  # whether the data's lists of answers were read as parts, if it has any
    labels: int  # how many training questions have one
    trained_on: np.ndarray  # on rank 0 alone: the digests of what the model will have learnt from, here or before
    skipped: list[dict[str, Any]]


class _Prepared(NamedTuple):
    """What rank 0 tells the others."""

    train: Path
    validation: dict[str, Path]
    test: dict[str, Path]
    kinds: set[Kind]
    has_parts: bool
    several_answers: bool | None
    labels: int


def read_sets(settings: Settings) -> Questions:
    translations, labels = reads_translations(settings), reads_translation_labels(settings)
    questions = read_questions(settings, translations=translations, translation_labels=labels)
    wrong = wrong_passages(questions.train, settings.negatives) if settings.negatives else []
    if settings.negatives and not wrong:
        raise UserError("--negatives found no wrong passage for any question. It needs data with several passages.")
    return questions._replace(train=questions.train + wrong, negatives=len(wrong))


def read_training_again(settings: Settings, fingerprint: dict[str, Any]) -> list[Example]:
    """The very questions from which `load_sets` cut the training windows, for a technique."""
    with quietly():
        examples = read_sets(settings).train
    require_same_files(settings, fingerprint)
    return examples


def _as_the_model_reads(questions: Questions, settings: Settings) -> Questions:
    """Translations that only a technique reads, such as a teacher's, stay out of the windows."""
    if model_reads_translations(settings) or not reads_translations(settings):
        return questions

    def bare(examples: list[Example]) -> list[Example]:
        return [replace(example, translations={}) for example in examples]

    validation, test = (
        {name: bare(own) for name, own in sets.items()} for sets in (questions.validation, questions.test)
    )
    return questions._replace(train=bare(questions.train), validation=validation, test=test)


def load_sets(settings: Settings, fingerprint: dict[str, Any], windower: Windower) -> Sets:
    evaluated: dict[str, list[Example]] = {}
    skipped: list[dict[str, Any]] = []
    learnt = digests_of([])
    techniques = technique_classes(settings)

    def entry(examples: list[Example], build: Any, option: bool, key: Any = None, **further: Any) -> Path:
        name = cache.entry_name(examples, windower, [build.__name__, option, key])
        path = cache.cache_folder(settings.cache_dir) / name
        cache.build_once(path, partial(build, examples, windower, option, **further))
        return path

    def prepare() -> _Prepared:
        nonlocal learnt
        questions = _as_the_model_reads(read_sets(settings), settings)
        learnt = _learnt_from(questions, settings)
        require_same_files(settings, fingerprint)
        evaluated.update(questions.validation | questions.test)
        skipped.extend(record._asdict() for record in questions.skipped)
        with_offsets = any(technique.reads_offsets for technique in techniques)
        has_parts = any_has_parts(questions.train)
        labelling = [
            *[Parts()] * (has_parts or bool(settings.can_give_several_spans)),
            *users_outputs(settings.outputs),
        ]
        code = [*source_digests(outputs), *map(file_digest, code_files(settings.outputs))]
        key = [with_offsets, [type(output).__name__ for output in labelling], code]
        further = {"with_offsets": with_offsets, "labeller": partial(labels_of, labelling)}
        train = entry(questions.train, write_training, settings.answer_windows_only, key, **further)
        report_reach(questions, windower, settings.max_answer_length)
        _report_windows(questions.train, cache.summary_of(train))
        validation, test = (
            {name: entry(examples, write_evaluation, settings.xlrc_carry) for name, examples in sets.items()}
            for sets in (questions.validation, questions.test)
        )
        # Negatives teach a model to rank passages. Abstaining on their account would cost it many right answers.
        given = questions.train[: len(questions.train) - questions.negatives]
        labels = [example.kind for example in given if example.references is not None]
        has_lists = any(map(lists_answers, (questions.train, *evaluated.values())))
        several_answers = settings.several_answers or (False if has_lists else None)
        return _Prepared(train, validation, test, set(labels), has_parts, several_answers, len(labels))

    shared = ranks.on_main(prepare)
    is_here = all(map(cache.is_whole, (shared.train, *shared.validation.values(), *shared.test.values())))
    own = ranks.on_all(lambda: shared if is_here else prepare())[ranks.rank()]  # a node may have a cache of its own
    validation, test = (
        [
            EvaluationSet(name, WindowStore(path / "windows.arrow"), evaluated.get(name, []))
            for name, path in paths.items()
        ]
        for paths in (own.validation, own.test)
    )
    kinds = own.kinds.union(*ranks.on_main(lambda: [technique.answer_kinds(settings) for technique in techniques]))
    train = WindowStore(own.train / "train.arrow")
    return Sets(train, validation, test, kinds, own.has_parts, own.several_answers, own.labels, learnt, skipped)


def _learnt_from(questions: Questions, settings: Settings) -> np.ndarray:
    """The training questions in all their languages, and those of the starting model and the teachers."""
    models = settings.model_name_or_path, *(model.name for model in named_models(settings))
    own = digests_of(texts for e in questions.train for texts in (e.texts, *e.translations.values()))
    learnt: np.ndarray = np.unique(np.concatenate([own, *map(trained_on, models)]))
    for name, examples in (questions.validation | questions.test).items():
        warn_of_overlap(examples, learnt, f"the set {name}")
    return learnt


def report_reach(questions: Questions, windower: Windower, max_answer_length: int, prefix: str = "") -> None:
    """A line for each set with labels. It is a warning if over 1 % of the answers cannot be learnt, or matched."""
    evaluated = {f"the set {name}": examples for name, examples in (questions.validation | questions.test).items()}
    for name, examples in {"the training set": questions.train, **evaluated}.items():
        reach = Reach.of(examples, windower, max_answer_length)
        # A long label still teaches where answers start and end. Only in a score does its length count.
        lost = {*reach.in_no_window, *reach.without_tokens, *(reach.too_long if name in evaluated else ())}
        line = prefix + reach.describe(name, max_answer_length)
        if len(lost) > 0.01 * reach.total:
            log.warning("%s `mrc-ds inspect --model_name_or_path` names the settings that would help.", line)
        elif reach.total:
            log.info("%s", line)


def _report_windows(examples: list[Example], summary: dict[str, Any]) -> None:
    if not summary["windows"]:
        raise UserError("No training window holds its answer. Raise --max_seq_length or --doc_stride.")
    log.info("%d training questions give %d windows.", len(examples), summary["windows"])


def advise_on_few_labels(sets: Sets, settings: Settings, start: ModelFolder) -> None:
    """An encoder that has never answered a question learns little from a few hundred of them."""
    is_reader = start.spec or start.is_transformers_reader
    if sets.labels < FEW_LABELS and not is_reader and not settings.unlabelled_file:
        log.info(
            "%d labels are few for an encoder that has not been trained to answer. Starting from a public reader "
            'usually scores far higher: see "With labels", docs/few-labels.md.',
            sets.labels,
        )


class Step(NamedTuple):
    number: int  # from 1
    batches: list[Pass]  # this rank's passes
    windows: int  # over all ranks
    tokens: int  # this rank's


Steps = Generator[Step, None, None]


@dataclass(frozen=True)
class Feed:
    """The training windows, step by step."""

    store: WindowStore
    order: TrainingOrder
    source_dropout: float
    seed: int

    def passes(self, step: int, rank: int, techniques: Sequence[Technique]) -> list[list[Window]]:
        epoch, shares = self.order.epoch(step), map(self.store.take, self.order.shares(step, rank))
        passes = ([hide_sources(window, self.source_dropout, self.seed, epoch) for window in share] for share in shares)
        return [windows_to_train(techniques, windows) for windows in passes]

    def steps(self, numbers: range, techniques: Sequence[Technique], pack: Callable[[list[Window]], Pass]) -> Steps:
        """This rank's batches, which a thread packs ahead of time."""

        def load(step: int) -> Step:
            passes = self.passes(step, ranks.rank(), techniques)
            # A translation that is also answered has been counted with its target.
            tokens = sum(window.tokens for windows in passes for window in windows if not window.language)
            return Step(step, [pack(windows) for windows in passes], len(self.order.windows(step)), tokens)

        return prefetched(load, numbers)
