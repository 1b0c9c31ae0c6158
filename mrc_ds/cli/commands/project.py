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
