"""A model folder names its head and outputs, and loading imports them. This keeps a stranger's from running code."""

import os
from collections.abc import Sequence
from pathlib import Path

from mrc_ds.runs.folder import RunFolder
from mrc_ds.settings.groups import Settings
from mrc_ds.settings.head import is_users_head
from mrc_ds.system.code import code_files
from mrc_ds.system.errors import UserError


def check_run_code(settings: Settings, run: RunFolder) -> None:
    """For settings that come from the run's own folder, which may be a stranger's."""
    named = [*filter(is_users_head, settings.head.split("+")), *settings.outputs, *settings.techniques]
    check_code(named, run.model, from_hub=False)


def check_code(classes: Sequence[str], folder: Path, *, from_hub: bool) -> None:
    """A class that is installed, or in the working folder, is the user's own. One that came with the model is not."""
    if classes and from_hub:
        raise UserError(f"This model imports {', '.join(classes)}. To let it, pass --trust_remote_code.")
    given = Path(os.path.abspath(folder))
    run = given.parent  # a run's folder is shared whole, too
    shared = [given, *[run] * (RunFolder(run).status.exists() and not Path.cwd().is_relative_to(run.resolve()))]
    for file in code_files(classes):
        places = Path(os.path.abspath(file)), file.resolve()
        if any(place.is_relative_to(top) for place in places for own in shared for top in (own, own.resolve())):
            raise UserError(f"{folder} would run {file}, which came with it. To let it, pass --trust_remote_code.")
