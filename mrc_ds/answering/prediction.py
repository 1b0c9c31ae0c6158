"""`mrc-ds predict`: a file of questions to a folder of answers, on one rank or many."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.data.reading.files import BadRecord, Use, read_files
from mrc_ds.data.reading.translations import join_translations
from mrc_ds.runs.folder import ResultFolder, RunFolder
from mrc_ds.runs.ownership import Guard
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.overlap import overlap_mark, warn_of_overlap
from mrc_ds.scoring.results import has_unanswerable, judge, save_skipped
from mrc_ds.settings.groups import MetricSettings, require_languages
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import real
from mrc_ds.system.values import NAME, convert

log = logging.getLogger(__name__)

Questions = tuple[list[Example], list[BadRecord]]  # with the records that were skipped


def named_sets(data: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """`a=x.json,b=y.json` is two sets. Plain files are one, whose name is empty."""
    if not any("=" in item and NAME.fullmatch(item.partition("=")[0]) and not os.path.exists(item) for item in data):
        return {"": data}
    return {name: (path,) for name, path in convert(data, dict[str, str], "DATA").items()}


def folder_of(name: str, output: Path) -> Path:
    """Named sets lie where a run keeps them."""
    return RunFolder(output).further(name).path if name else output


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise UserError(f"--max_eval_samples must be at least 1, not {limit}.")


def read_sets(
    sets: Mapping[str, tuple[str, ...]], translations: dict[str, str], limit: int | None, **options: Any
) -> dict[str, Questions]:
    """One file of translations serves all the sets."""
    require_languages(translations, "--translations")
    readings = {name: read_files(files, Use.PREDICT, **options) for name, files in sets.items()}
    skipped = join_translations([reading.examples for reading in readings.values()], translations, **options)
    return {name: (reading.examples[:limit], reading.bad + skipped) for name, reading in readings.items()}


def read_questions(data: tuple[str, ...], translations: dict[str, str], limit: int | None, **options: Any) -> Questions:
    return read_sets({"": data}, translations, limit, **options)[""]


def check_output(output: Path, names: Iterable[str], guard: Guard) -> None:
    if RunFolder(output).status.exists():
        raise UserError(f"{output} is a run's folder, whose results this would replace. Choose another --output_dir.")
    for name in names:
        guard.check_files(ResultFolder(folder_of(name, output)).result_files())


class Answered(NamedTuple):
    """One set's results, before they are written."""

    save: Callable[[Path], None]  # writes their files into a folder
    metrics: Mapping[str, Any]  # empty where the data has no answers
    total: int
    calibrated: bool
    skipped: Sequence[BadRecord] = ()

    def summary(self, output: Path) -> Mapping[str, Any]:
        written = str(ResultFolder(output).predictions)
        return self.metrics or {"total": self.total, "predictions": written, "calibrated": self.calibrated}


def answer_set(
    reader: Reader, examples: list[Example], skipped: list[BadRecord], metric: MetricSettings
) -> Answered | None:
    """The ranks share the work, and only rank 0 gets the results."""
    together = ranks.size() > 1
    if together:
        ranks.join()
    reader = reader.for_data(examples)
    logits = reader.logits(examples, together=together)
    if logits is None:
        return None
    labelled = any(example.references is not None for example in examples)
    scorer, spec = Scorer.for_data(examples, metric) if labelled else Scorer("squad"), reader.spec
    results = judge(
        examples, logits, spec.answers, scorer, spec.tuned_on, spec.calibration, reader.cut_questions(examples)
    )
    results.metrics.update(overlap_mark(examples, reader.trained_on))
    warn_of_overlap(examples, reader.trained_on, "this set")
    if has_unanswerable(examples) and not spec.abstains and not spec.answers.min_confidence:
        best = results.metrics["best_threshold"]
        log.warning(
            "Some questions have no answer, but this model was not trained to abstain. With "
            "--null_score_diff_threshold %.3f, F1 would be %.1f here. `mrc-ds tune` stores a threshold.",
            *(best["null_score_diff_threshold"], best["f1"]),
        )
    return Answered(results.save, results.metrics, len(examples), spec.calibration is not None, skipped)


def write_sets(sets: Mapping[Path, Answered], guard: Guard) -> None:
    """Every set is written aside, and all the old results go, before the first new file takes its place.

    So wherever the command is stopped, no set of one model is left beside a set of another.
    """
    files = {output: ResultFolder(output).result_files() for output in sets}
    with ExitStack() as stack:
        for output, answered in sets.items():
            scratch = stack.enter_context(guard.replacing(*files[output])).parent
            answered.save(scratch)
            save_skipped([record._asdict() for record in answered.skipped], scratch, output)
        if len(sets) > 1:
            with suppress(UserError):  # a file was edited meanwhile, which `replacing` spares and reports
                guard.check_files(old := [file for own in files.values() for file in reversed(own)])
                for file in old:
                    real(file).unlink(missing_ok=True)


def predict(
    reader: Reader, examples: list[Example], skipped: list[BadRecord], output: Path, metric: MetricSettings
) -> Mapping[str, Any]:
    """Answers and writes one set. Returns the metrics, or where there are no answers, what was written."""
    answered = answer_set(reader, examples, skipped, metric)
    if answered is None:
        return {}
    write_sets({output: answered}, Guard())
    return answered.summary(output)
