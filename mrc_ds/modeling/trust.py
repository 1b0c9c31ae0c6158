"""A model folder names its head, and loading imports that name. This keeps a stranger's folder from running code."""

import os
from pathlib import Path

from mrc_ds.runs.folder import RunFolder
from mrc_ds.settings.groups import Settings
from mrc_ds.settings.head import is_users_head
from mrc_ds.system.code import code_files
from mrc_ds.system.errors import UserError


def check_run_code(settings: Settings, run: RunFolder) -> None:
    """For settings that come from the run's own folder, which may be a stranger's."""
    for users_class in (settings.head, *settings.techniques):
        check_head_code(users_class, run.model, from_hub=False)


def check_head_code(head: str, folder: Path, *, from_hub: bool) -> None:
    """A head that is installed, or in the working folder, is the user's own. One that came with the model is not."""
    if not is_users_head(head):
        return
    if from_hub:
        raise UserError(f"This model imports the head {head}. To let it, pass --trust_remote_code.")
    given = Path(os.path.abspath(folder))
    run = given.parent  # a run's folder is shared whole, too
    shared = [given, *[run] * (RunFolder(run).status.exists() and not Path.cwd().is_relative_to(run.resolve()))]
    for file in code_files(filter(is_users_head, head.split("+"))):
        places = Path(os.path.abspath(file)), file.resolve()
        if any(place.is_relative_to(top) for place in places for own in shared for top in (own, own.resolve())):
            raise UserError(f"{folder} would run {file}, which came with it. To let it, pass --trust_remote_code.")
