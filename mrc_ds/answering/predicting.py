"""`mrc-ds predict`: a file of questions to a folder of answers, on one rank or many."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.data.reading import BadRecord, Use, read_files, write_skipped
from mrc_ds.data.translations import join_translations
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.ownership import check_results
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import has_unanswerable, judge
from mrc_ds.settings.groups import MetricSettings, require_languages
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError
from mrc_ds.system.outputs import Guard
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
    check_limit(limit)
    readings = {name: read_files(files, Use.PREDICT, **options) for name, files in sets.items()}
    skipped = join_translations([reading.examples for reading in readings.values()], translations, **options)
    return {name: (reading.examples[:limit], reading.bad + skipped) for name, reading in readings.items()}


def read_questions(data: tuple[str, ...], translations: dict[str, str], limit: int | None, **options: Any) -> Questions:
    return read_sets({"": data}, translations, limit, **options)[""]


def check_output(output: Path, names: Iterable[str], guard: Guard) -> None:
    if RunFolder(output).status.exists():
        raise UserError(f"{output} is a run's folder, whose results this would replace. Choose another --output_dir.")
    for name in names:
        check_results(folder_of(name, output), guard)
    output.mkdir(parents=True, exist_ok=True)


def predict(
    reader: Reader, examples: list[Example], skipped: list[BadRecord], output: Path, metric: MetricSettings
) -> Mapping[str, Any]:
    """Returns the metrics, or where there are no answers, what was written."""
    together = ranks.size() > 1
    if together:
        ranks.join()
    logits = reader.logits(examples, together=together)
    if logits is None:
        return {}
    labelled = any(example.references is not None for example in examples)
    scorer = Scorer.for_data(examples, metric) if labelled else Scorer("squad")
    spec, folder = reader.spec, RunFolder(output)
    results = judge(examples, logits, spec.answers, scorer, spec.tuned_on, spec.calibration)
    if has_unanswerable(examples) and not spec.abstains and not spec.answers.min_confidence:
        best = results.metrics["best_threshold"]
        log.warning(
            "Some questions have no answer, but this model never abstains. With --null_score_diff_threshold %.3f, "
            "F1 would be %.1f here. `mrc-ds tune` stores a threshold.",
            *(best["null_score_diff_threshold"], best["f1"]),
        )
    results.save(output)
    write_skipped(folder.skipped, [record._asdict() for record in skipped])
    return results.metrics or {"total": len(examples), "predictions": str(folder.predictions)}
