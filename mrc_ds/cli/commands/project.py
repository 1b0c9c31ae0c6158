"""Commands for getting started."""

from pathlib import Path

from mrc_ds.cli.registry import command, show
from mrc_ds.settings.flags import checked_layer
from mrc_ds.settings.groups import GROUPS
from mrc_ds.system.errors import Failure


@command(*GROUPS)
def demo(*, output_dir: str = "runs/demo", **flags: str) -> None:
    """Train on the bundled sample through the deepspeed launcher, and answer unseen questions.

    Args:
        output_dir: The run's folder.
    """
    from mrc_ds.cli.demo import run_demo

    checked_layer(flags)
    show(run_demo(Path(output_dir), flags))


@command()
def init(folder: str) -> None:
    """Write out the Slurm scripts, recipes, DeepSpeed files and sweep, to edit.

    Args:
        folder: Where they go. Files that are there are kept.
    """
    from mrc_ds.system.cache import copy_shipped

    show(copy_shipped(Path(folder)))


@command()
def doctor() -> None:
    """Show what this machine will use, with each kernel checked against its twin."""
    from mrc_ds.cli.doctor import examine
    from mrc_ds.runs.tables import table

    rows, healthy = examine()
    show(table(["check", "result", "detail"], rows))
    if not healthy:
        raise Failure("Some checks failed.")


@command()
def prove(
    *,
    output_dir: str,
    minutes: float | None = None,
    only: tuple[str, ...] = (),
    shapes: tuple[str, ...] = (),
    model: str | None = None,
    train_file: str | None = None,
    validation_file: str | None = None,
    overwrite: bool = False,
) -> None:
    """Check and time every fast path on this card, and write a table of the results.

    Args:
        output_dir: Where report.md goes. The same command goes on with the pieces that have not passed.
        minutes: Stop within so many minutes. No piece takes more than 8, and 0 only downloads what is needed.
        only: The pieces to run, as attention,trial-*. The report names those that are still to run.
        shapes: The encoders to time. By default base,large,modernbert, and on a CPU small,modernbert.
        model: A copy of google-bert/bert-base-chinese, which is otherwise downloaded.
        train_file: A copy of CMRC 2018 train, which is otherwise downloaded.
        validation_file: The same for its dev set.
        overwrite: Replace a file that mrc-ds did not write. Never an input.
    """
    from mrc_ds.proving import runner

    inputs = {"model": model, "train": train_file, "dev": validation_file}
    text, passed = runner.prove(
        Path(output_dir), only=only, shapes=shapes, minutes=minutes, overwrite=overwrite, **inputs
    )
    show(text)
    if not passed:
        raise Failure(f"Some checks failed. {Path(output_dir, 'logs')} has each piece's log.")
