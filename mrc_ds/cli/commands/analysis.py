"""Commands for predictions and finished runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mrc_ds.cli.registry import command, show, take
from mrc_ds.runs.ownership import Guard
from mrc_ds.settings.groups import FileSettings, MetricSettings

if TYPE_CHECKING:
    from mrc_ds.data.examples import Example


@command(FileSettings, MetricSettings)
def evaluate(
    data: tuple[str, ...],
    predictions: str,
    *,
    questions: str | None = None,
    **flags: str,
) -> None:
    """Score predictions as the official scorers do, or a table against one with the right values.

    Args:
        data: The questions with their references.
        predictions: A JSON object from id to answer, or a folder with predictions.json.
        questions: The YAML file of a table's columns. DATA and PREDICTIONS are then tables.
    """
    if questions:
        from mrc_ds.tables.scores import score_table

        show(score_table(Path(",".join(data)), Path(predictions), Path(questions), take(flags, FileSettings).encoding))
        return
    from mrc_ds.scoring import results

    examples = _references(data, [predictions], take(flags, FileSettings))
    show(results.evaluate(examples, Path(predictions), take(flags, MetricSettings)))


def _references(data: Sequence[str], predictions: Sequence[str], settings: FileSettings) -> list["Example"]:
    """With lists of answers read as they were by the runs that made these predictions."""
    from mrc_ds.data.reading.files import Use, read_files
    from mrc_ds.scoring.results import were_scored_as_parts

    examples = read_files(data, Use.SCORE, **settings.reading()).examples
    if settings.several_answers is None and were_scored_as_parts(list(map(Path, predictions)), examples):
        return read_files(data, Use.SCORE, **replace(settings, several_answers=True).reading()).examples
    return examples


@command(FileSettings, MetricSettings)
def compare(
    data: tuple[str, ...],
    pred_a: tuple[str, ...],
    pred_b: tuple[str, ...],
    *,
    json: bool = False,
    resamples: int = 10000,
    seed: int = 0,
    **flags: str,
) -> None:
    """Test whether predictions B are better than predictions A, as they are and decoded alike.

    Args:
        data: The questions with their references.
        pred_a: A prediction file or a run's folder; or several, one per seed, with commas between.
        pred_b: The same for the other system.
        json: Print one JSON object.
        resamples: The size of the bootstrap.
        seed: The seed of the bootstrap.
    """
    from mrc_ds.analysis import comparison

    examples = _references(data, [*pred_a, *pred_b], take(flags, FileSettings))
    found = comparison.compare(examples, pred_a, pred_b, take(flags, MetricSettings), resamples=resamples, seed=seed)
    show(found if json else comparison.as_text(found, examples))


@command(MetricSettings)
def combine(*runs: str, output_dir: str, overwrite: bool = False, **flags: str) -> None:
    """Make one set of answers from several readers' answers to the same questions, and score it.

    The metric defaults to that of the first run.

    Args:
        runs: Two or more folders of runs, or that `mrc-ds predict` wrote.
        output_dir: Where the combined predictions go.
        overwrite: Replace a file that mrc-ds did not write. Never an input.
    """
    from mrc_ds.analysis.combination import combine_runs

    metric = take(flags, MetricSettings) if flags else None
    show(combine_runs([Path(run) for run in runs], Path(output_dir), metric, overwrite))


@command()
def tune(
    run: str,
    *,
    on: str | None = None,
    model: str | None = None,
    model_revision: str | None = None,
    output_dir: str | None = None,
    calibration_questions: int = 1000,
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> None:
    """Search the decoding settings on saved logits, fit the confidence, and store both with the model.

    Args:
        run: A finished run, or a folder that `mrc-ds predict` wrote.
        on: The name of the validation set to tune on. The default is the main one.
        model: The model that made the predictions. The default is the run's. Any other is refused.
        model_revision: The branch, tag or commit of a Hub model.
        output_dir: A new folder for a tuned copy of the model, which then stays as it is. A Hub model needs one.
        calibration_questions: The most questions that the model reads with a wrong passage. 0 fits no confidence.
        dry_run: Store nothing.
        trust_remote_code: Let the model's own Python code run.
    """
    from mrc_ds.analysis.tuner import tune_run

    found = tune_run(
        Path(run),
        on,
        model,
        store=not dry_run,
        output=Path(output_dir) if output_dir else None,
        calibration_questions=calibration_questions,
        revision=model_revision,
        trust_remote_code=trust_remote_code,
    )
    show(found)


@command()
def report(
    *runs: str,
    output: str = "report.html",
    questions: tuple[str, ...] | None = None,
    model: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
) -> None:
    """Write one self-contained HTML page about runs or a chain.

    Args:
        runs: Folders of runs, of chains, or that `mrc-ds predict` wrote. The later ones are compared with the first.
        output: The page to write.
        questions: The ids of the questions to look into. The default is a fixed and a broken one, or else errors.
        model: The model that made a folder of predictions. A run has its own.
        trust_remote_code: Let the model's own Python code run.
        overwrite: Replace a file that mrc-ds did not write. Never an input.
    """
    from mrc_ds.analysis.report import report_page
    from mrc_ds.runs.chains import ChainFolder

    folders = [ChainFolder(Path(run)) for run in runs]
    read = [path for folder in folders for run in folder.runs() for path in (folder.index, *run.own_paths())]
    guard = Guard([*read, model], overwrite)
    guard.check_files([Path(output)])
    page = report_page([Path(run) for run in runs], questions, Path(model) if model else None, trust_remote_code)
    guard.write_text(Path(output), page)
    show(output)


@command()
def dashboard(*, entity: str | None = None, project: str | None = None, dry_run: bool = False) -> None:
    """Make a W&B workspace for your runs, and print its address.

    Args:
        entity: The W&B user or team. The default is $WANDB_ENTITY, or that of your login.
        project: The default is $WANDB_PROJECT, or mrc-ds.
        dry_run: Only list the panels. It needs no login.
    """
    from mrc_ds.analysis.dashboard import publish

    show(publish(entity, project, dry_run))
