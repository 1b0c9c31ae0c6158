"""`mrc-ds predict`: a file of questions to a folder of answers, on one rank or many."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.data.reading import BadRecord, Use, read_files, write_skipped
from mrc_ds.data.translations import join_translations
from mrc_ds.runs.folder import RunFolder
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import judge
from mrc_ds.settings.groups import MetricSettings, require_languages
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError


def read_questions(
    data: tuple[str, ...], translations: dict[str, str], limit: int | None, **options: Any
) -> tuple[list[Example], list[BadRecord]]:
    require_languages(translations, "--translations")
    if limit is not None and limit < 1:
        raise UserError(f"--max_eval_samples must be at least 1, not {limit}.")
    reading = read_files(data, Use.PREDICT, **options)
    skipped = reading.bad + join_translations([reading.examples], translations, **options)
    return reading.examples[:limit], skipped


def check_output(output: Path) -> None:
    if RunFolder(output).status.exists():
        raise UserError(f"{output} is a run's folder, whose results this would replace. Choose another --output_dir.")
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
    results, folder = judge(examples, logits, reader.spec.answers, scorer, reader.spec.tuned_on), RunFolder(output)
    results.save(output)
    write_skipped(folder.skipped, [record._asdict() for record in skipped])
    return results.metrics or {"total": len(examples), "predictions": str(folder.predictions)}
