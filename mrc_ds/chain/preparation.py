"""A recipe's `prepare` steps. One runs only if a stage needs its file, and that is missing or out of date."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.chain.recipe import Recipe, Stage, expand_path
from mrc_ds.data.download import download, files_of
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.generation.job import Generation
from mrc_ds.language_models.endpoint import Endpoint
from mrc_ds.runs.chains import ChainFolder
from mrc_ds.runs.ownership import is_ours
from mrc_ds.settings.groups import DataSettings, FileSettings, Precision, Settings
from mrc_ds.system import memory
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder
from mrc_ds.system.values import convert
from mrc_ds.training.plan import reads_translations
from mrc_ds.translation import aligner
from mrc_ds.translation.corpus import Stored
from mrc_ds.translation.job import translate_examples
from mrc_ds.translation.provenance import Standing, standing

log = logging.getLogger(__name__)

_NAMING_KEYS = ("model", "endpoint", "examples", "questions", "check")
_ENDPOINT_KEYS = {"endpoint": str, "concurrency": int, "timeout": float}
# For each step that makes a file: its keys that name inputs, its other required keys, and its optional ones.
_STEP_KEYS: dict[str, tuple[tuple[str, ...], tuple[str, ...], dict[str, Any]]] = {
    "translate": (
        ("translate",),
        ("model", "source", "target"),
        {"batch_size": int, "num_beams": int, "model_revision": str, **_ENDPOINT_KEYS},
    ),
    "generate": (
        ("generate",),
        ("model",),
        dict.fromkeys(("per_passage", "max_passages", "max_reply_tokens", "batch_size"), int)
        | dict.fromkeys(("examples", "questions", "check", "model_revision"), str)
        | {"answers": bool, "unanswerable": float, **_ENDPOINT_KEYS},
    ),
    "align": (
        ("align", "translation"),
        (),
        {"model": str, "min_confidence": float, "batch_size": int, "precision": Precision, "model_revision": str},
    ),
}


class Step(NamedTuple):
    action: str  # translate, align or generate
    inputs: list[Path]
    options: dict[str, Any]

    @property
    def model(self) -> str:
        return str(self.options.get("model", aligner.DEFAULT_MODEL))

    @property
    def models_here(self) -> dict[str, str | None]:
        """Those that it loads, with their revisions."""
        own = {} if self.options.get("endpoint") else {self.model: self.options.get("revision")}
        return own | ({self.options["check"]: None} if self.options.get("check") else {})

    def standing(self, output: Path, settings: DataSettings) -> Standing:
        if self.action != "generate":
            return standing(output, self.inputs, **settings.reading())
        is_outdated = Generation(**self.options).is_outdated(self.inputs, output)
        return Standing(f"{self.inputs[0]} or the step has changed since" if is_outdated else None, not is_ours(output))

    def run(self, output: Path, settings: DataSettings) -> None:
        """On all ranks together."""
        reading = settings.reading()
        if self.action == "align":
            aligner.align_files(self.inputs[:1], self.inputs[1], output, **self.options, **reading)
        elif self.action == "generate":
            log.info("Generated: %s", Generation(**self.options).run(self.inputs, output, FileSettings(**reading)))
        else:
            examples = read_files(self.inputs, Use.TRANSLATE, **reading).examples
            translate_examples(examples, output, inputs=self.inputs, reading=reading, **self.options)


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


def _steps(recipe: Recipe) -> tuple[dict[Path, str], dict[Path, Step]]:
    downloads, translations = dict[Path, str](), {}
    for number, step in enumerate(recipe.prepare, 1):
        where = f"{recipe.path}, prepare step {number}"
        if "download" in step and set(step) <= {"download", "output_dir"}:
            folder = Path(expand_path(convert(step.get("output_dir", "${MRC_DATA}"), str, where))).absolute()
            for name in convert(step["download"], tuple[str, ...], where):
                downloads |= files_of(name, folder)
            continue
        action = next((action for action in _STEP_KEYS if action in step), "translate")
        inputs, required, optional = _STEP_KEYS[action]
        needed = [*inputs, *required, "output"]
        if not set(needed) <= set(step) <= {*needed, *optional}:
            raise UserError(
                f"{where} has the keys {', '.join(step)}. It needs download, or all of {', '.join(needed)}."
            )
        options = {key: convert(value, optional.get(key, str), f"{where}: {key}") for key, value in step.items()}
        if "model_revision" in options:
            options["revision"] = options.pop("model_revision")
        options |= {key: expand_path(options[key]) for key in _NAMING_KEYS if key in options}
        *paths, output = (Path(expand_path(options.pop(key))).absolute() for key in (*inputs, "output"))
        if options.get("endpoint"):
            Endpoint(options["model"], options["endpoint"])  # refuses a URL that may not be shown
        translations[output] = Step(action, paths, options)
    return downloads, translations


def data_files(settings: Settings) -> list[Path]:
    if not reads_translations(settings):
        settings = replace(settings, train_translations={}, validation_translations={}, test_translations={})
    return [Path(path).absolute() for path in settings.paths()]


def plan_preparation(recipe: Recipe, stages: Sequence[Stage]) -> Preparation:
    """What `stages` lack. A missing file that no step makes is an error."""
    downloads, translations = _steps(recipe)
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
