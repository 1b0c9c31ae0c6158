"""A run's questions as cached windows. Rank 0 builds them once; every rank maps the same files."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mrc_ds.data.examples import Example, Kind
from mrc_ds.data.reading import BadRecord, Use, open_dataset, read_files, read_rows
from mrc_ds.data.store import WindowStore, write_windows
from mrc_ds.data.translations import join_translations
from mrc_ds.data.windows import Window, Windower
from mrc_ds.settings.groups import DataSettings, Settings, WindowSettings
from mrc_ds.system import ranks
from mrc_ds.system.cache import cache_root
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import (
    locked,
    read_journal,
    read_stored_json,
    remove,
    value_digest,
    write_json,
    write_json_lines,
    written_aside,
)
from mrc_ds.system.values import UNNAMED
from mrc_ds.training.planning import reads_translations

log = logging.getLogger(__name__)

_CACHE_FORMAT = 2  # raise it whenever reading or windowing changes its result
TEST = "test"


class EvaluationSet(NamedTuple):
    name: str
    windows: WindowStore
    questions: Path

    def examples(self) -> list[Example]:
        return [Example.from_row(row) for row in read_journal(self.questions)]


class Sets(NamedTuple):
    train: WindowStore
    validation: list[EvaluationSet]  # the first is the main one
    test: EvaluationSet | None
    abstains: bool
    yes_no: bool
    skipped: list[dict[str, Any]]


def load_sets(settings: Settings, fingerprint: dict[str, Any], windower: Windower) -> Sets:
    key = [
        _CACHE_FORMAT,
        windower.tokenizer.definition,
        asdict(settings.part(WindowSettings)),
        {name: fingerprint.get(name) for name in asdict(settings.part(DataSettings))},
        list(settings.validation_file),
        [settings.answer_windows_only, reads_translations(settings), settings.xlrc_carry],
        [settings.validation_fraction and settings.seed],
    ]
    folder = Path(settings.cache_dir or cache_root() / "windows") / value_digest(key)

    def build_once() -> None:
        with locked(folder.with_suffix(".lock")):
            if _is_whole(folder):
                log.info("Using the windows cached in %s.", folder)
                for level, message in read_stored_json(folder / "summary.json")["messages"]:
                    log.log(level, "%s", message)
                return
            remove(folder)
            with written_aside(folder) as aside:
                aside.mkdir()
                _build(aside, settings, windower)

    ranks.on_main(build_once)
    ranks.on_all(lambda: None if _is_whole(folder) else build_once())  # a node that has a cache of its own
    summary = read_stored_json(folder / "summary.json")
    evaluated = [
        EvaluationSet(name, WindowStore(folder / f"{number}.arrow"), folder / f"{number}.jsonl")
        for number, name in enumerate(summary["sets"])
    ]
    test = evaluated.pop() if settings.test_file else None
    train = WindowStore(folder / "train.arrow")
    return Sets(train, evaluated, test, summary["abstains"], summary["yes_no"], summary["skipped"])


def _is_whole(folder: Path) -> bool:
    """Scratch disks are purged file by file."""
    try:
        sizes = read_stored_json(folder / "summary.json")["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (UserError, OSError):
        return False


class _Messages(logging.Handler):
    """Keeps what building logs, such as the counts of mended records, to say it again when the cache is used."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.levelno, record.getMessage()))


def _build(folder: Path, settings: Settings, windower: Windower) -> None:
    messages = _Messages()
    logging.getLogger("mrc_ds").addHandler(messages)
    try:
        train, evaluated, skipped = read_sets(settings)
        write_windows(folder / "train.arrow", _training_windows(train, windower, settings.answer_windows_only))
        for number, examples in enumerate(evaluated.values()):
            write_windows(folder / f"{number}.arrow", windower.cut(examples, answer_translations=settings.xlrc_carry))
            write_json_lines(folder / f"{number}.jsonl", (example.to_row() for example in examples))
    finally:
        logging.getLogger("mrc_ds").removeHandler(messages)
    kinds = {example.kind for example in train}
    summary = {
        "sets": list(evaluated),
        "abstains": Kind.NONE in kinds,
        "yes_no": bool(kinds & {Kind.YES, Kind.NO}),
        "skipped": [record._asdict() for record in skipped],
        "messages": messages.lines,
        "sizes": {file.name: file.stat().st_size for file in folder.iterdir()},
    }
    write_json(folder / "summary.json", summary)


def read_sets(settings: Settings) -> tuple[list[Example], dict[str, list[Example]], list[BadRecord]]:
    skipped: list[BadRecord] = []
    options: dict[str, Any] = {"on_bad_record": settings.on_bad_record, "encoding": settings.encoding}
    splits = open_dataset(settings.dataset_name, settings.dataset_config_name) if settings.dataset_name else {}

    def read(source: tuple[str, ...] | str, use: Use) -> list[Example]:
        """Files, or the name of a split."""
        if isinstance(source, str):
            reading = read_rows(splits[source], f"{settings.dataset_name} ({source})", use, settings.on_bad_record)
        else:
            reading = read_files(source, use, **options)
        skipped.extend(reading.bad)
        return reading.examples

    def translate(sets: list[list[Example]], files: dict[str, str], with_labels: bool = False) -> None:
        if reads_translations(settings) and sets:
            skipped.extend(join_translations(sets, files, with_labels=with_labels, **options))

    train = read(settings.train_file or "train", Use.TRAIN)
    if not train:
        raise UserError("No training question is left once the bad records are skipped.")
    translate([train], settings.train_translations, with_labels=settings.xlrc_carry)
    evaluated = {name: read((path,), Use.VALIDATE) for name, path in settings.validation_file.items()}
    if not evaluated and not settings.validation_fraction and "validation" in splits:
        evaluated[UNNAMED] = read("validation", Use.VALIDATE)
    translate(list(evaluated.values()), settings.validation_translations)
    if settings.validation_fraction:
        train, evaluated[UNNAMED] = hold_out(train, settings.validation_fraction, settings.seed)
    train = train[: math.ceil(len(train) * settings.train_fraction)][: settings.max_train_samples]
    evaluated = {name: examples[: settings.max_eval_samples] for name, examples in evaluated.items()}
    _warn_of_leaks(train, evaluated)
    if settings.test_file:
        evaluated[TEST] = read((settings.test_file,), Use.PREDICT)
        translate([evaluated[TEST]], settings.test_translations)
    return train, evaluated, skipped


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


def _training_windows(examples: list[Example], windower: Windower, answers_only: bool) -> Iterator[Window]:
    spans = np.array([example.kind is Kind.SPAN for example in examples])
    held, count = np.zeros(len(examples), dtype=bool), 0
    for window in windower.cut(examples):
        held[window.example] |= window.kind == Kind.SPAN
        if not answers_only or window.kind == Kind.SPAN or not spans[window.example]:
            count += 1
            yield replace(window, char_starts=window.char_starts[:0], char_ends=window.char_ends[:0])
    if lost := np.flatnonzero(spans & ~held).tolist():
        log.warning(
            "No window holds the whole answer of %d training questions, the first being %s. "
            "`mrc-ds inspect --model_name_or_path` names the setting that would help.",
            *(len(lost), examples[lost[0]].id),
        )
    if not count:
        raise UserError("No training window holds its answer. Raise --max_seq_length or --doc_stride.")
    log.info("%d training questions give %d windows.", len(examples), count)
