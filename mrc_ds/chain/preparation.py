"""A recipe's `prepare` steps. One runs only if a stage needs its file, and that is missing or out of date."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from mrc_ds.chain.recipe import Recipe, Stage
from mrc_ds.chain.steps import Step, steps_of
from mrc_ds.data.download import download
from mrc_ds.runs.chains import ChainFolder
from mrc_ds.settings.groups import DataSettings, Settings
from mrc_ds.system import memory
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder
from mrc_ds.training.plan import reads_translations
from mrc_ds.translation.corpus import Stored

log = logging.getLogger(__name__)


@dataclass
class Preparation:
    downloads: dict[Path, str] = field(default_factory=dict)  # the address of each file
    translations: dict[Path, tuple[Step, DataSettings]] = field(default_factory=dict)  # each after its inputs
    models: dict[str, str | None] = field(default_factory=dict)  # the revision of each
    outdated: dict[Path, str] = field(default_factory=dict)  # the translations that are there already, with the reason

    def lines(self) -> list[str]:
        return [f"download {path}" for path in self.downloads] + [
            f"{step.action} {step.inputs[-1]} to {path} with {step.model}"
            + (f" at {step.options['endpoint']}" if step.options.get("endpoint") else "")
            + (f" again, as {self.outdated[path]}" if path in self.outdated else "")
            for path, (step, _) in self.translations.items()
        ]

    def fetch(self, fetch_command: str | None) -> None:
        """All that needs the network. `fetch_command` is what a job names if its node has none."""
        with _advised(fetch_command):
            for name, revision in self.models.items():
                model_folder(name, revision)
            for path, url in self.downloads.items():
                if fetch_command and os.environ.get("HF_HUB_OFFLINE", "0") not in ("", "0"):
                    raise UserError(f"{path} is missing, and HF_HUB_OFFLINE is set.")
                download(path, url)

    def translate(self, folder: ChainFolder) -> None:
        """On all ranks together. `folder` is that of the chain whose status shows the progress."""
        for number, (output, (step, settings)) in enumerate(self.translations.items(), 1):
            part = f"Making {output.name}, file {number} of {len(self.translations)}"
            log.info("%s.", part)
            with folder.noting_progress(part):
                step.run(output, settings)
            memory.release()


@contextmanager
def _advised(fetch_command: str | None) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not fetch_command:
            raise
        raise UserError(f"{error}\nIf this node is offline, first run on a login node: {fetch_command}") from None


def data_files(settings: Settings) -> list[Path]:
    if not reads_translations(settings):
        settings = replace(settings, train_translations={}, validation_translations={}, test_translations={})
    return [Path(path).absolute() for path in settings.paths()]


def plan_preparation(recipe: Recipe, stages: Sequence[Stage]) -> Preparation:
    """What `stages` lack. A missing file that no step makes is an error."""
    downloads, translations = steps_of(recipe)
    plan = Preparation()

    def need(path: Path, stage: Stage) -> None:
        step = translations.pop(path, None)  # so that each is looked at once
        if path.exists():
            if not step or not (reason := why_outdated(path, step, stage)):
                return
            plan.outdated[path] = reason
        if step:
            for needed in step.inputs:
                need(needed, stage)
            plan.translations[path] = step, stage.settings
            for name, revision in step.models_here.items():
                plan.models.setdefault(name, revision)
        elif path in downloads:
            plan.downloads[path] = downloads[path]
        elif path not in plan.translations:
            raise UserError(f"{recipe.path}, stage {stage.name}: {path} does not exist, and no prepare step makes it.")

    def why_outdated(path: Path, step: Step, stage: Stage) -> str | None:
        """An input that is gone is not made again only to check what was made from it."""
        for source in filter(Path.exists, step.inputs):
            need(source, stage)
        found = step.standing(path, stage.settings)
        inherited = next((plan.outdated[source] for source in step.inputs if source in plan.outdated), None)
        reason = found.stale or (inherited if Stored.open(path) else None)
        if reason and found.edited:
            raise UserError(
                f"{path} is out of date, as {reason}, but it may hold edits of yours, so it is not made again. "
                "Move it away to have it made anew, or put back what it was made from."
            )
        return reason

    for stage in stages:
        if not recipe.makes(stage.settings.model_name_or_path):
            plan.models[stage.settings.model_name_or_path] = stage.settings.model_revision
        for model in recipe.foreign_models(stage):
            plan.models.setdefault(model.name, None)
        for path in data_files(stage.settings):
            need(path, stage)
    return plan
