"""A recipe's `prepare` steps. One runs only if a stage needs the file that it makes, and that file is missing."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.chain.recipe import Recipe, Stage, expand_path
from mrc_ds.data.download import download, files_of
from mrc_ds.data.reading import Use, read_files
from mrc_ds.settings.groups import Settings
from mrc_ds.system import memory
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder
from mrc_ds.system.values import convert
from mrc_ds.translation.job import translate_examples

log = logging.getLogger(__name__)

_TRANSLATE_KEYS = {"translate": str, "model": str, "source": str, "target": str, "output": str}
_TRANSLATE_OPTIONS = {"batch_size": int, "num_beams": int}


class TranslateStep(NamedTuple):
    data: Path
    options: dict[str, Any]


@dataclass
class Preparation:
    downloads: dict[Path, str] = field(default_factory=dict)  # the address of each file
    translations: dict[Path, tuple[TranslateStep, Settings]] = field(default_factory=dict)
    models: dict[str, str | None] = field(default_factory=dict)  # the revision of each

    def lines(self) -> list[str]:
        return [f"download {path}" for path in self.downloads] + [
            f"translate {step.data} to {path} with {step.options['model']}"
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

    def translate(self) -> None:
        """On all ranks together."""
        for output, (step, settings) in self.translations.items():
            reading = read_files(
                [step.data], Use.TRANSLATE, on_bad_record=settings.on_bad_record, encoding=settings.encoding
            )
            translate_examples(reading.examples, output, **step.options)
            memory.release()


@contextmanager
def _advised(fetch_command: str | None) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not fetch_command:
            raise
        raise UserError(f"{error}\nIf this node is offline, first run on a login node: {fetch_command}") from None


def _steps(recipe: Recipe) -> tuple[dict[Path, str], dict[Path, TranslateStep]]:
    downloads, translations = dict[Path, str](), {}
    for number, step in enumerate(recipe.prepare, 1):
        where = f"{recipe.path}, prepare step {number}"
        if "download" in step and set(step) <= {"download", "output_dir"}:
            folder = Path(expand_path(convert(step.get("output_dir", "${MRC_DATA}"), str, where))).absolute()
            for name in convert(step["download"], tuple[str, ...], where):
                downloads |= files_of(name, folder)
        elif set(_TRANSLATE_KEYS) <= set(step) <= {*_TRANSLATE_KEYS, *_TRANSLATE_OPTIONS}:
            kinds = _TRANSLATE_KEYS | _TRANSLATE_OPTIONS
            options = {key: convert(value, kinds[key], f"{where}: {key}") for key, value in step.items()}
            options["model"] = expand_path(options["model"])
            data, output = (Path(expand_path(options.pop(key))).absolute() for key in ("translate", "output"))
            translations[output] = TranslateStep(data, options)
        else:
            raise UserError(
                f"{where} has the keys {', '.join(step)}. It needs download, or all of {', '.join(_TRANSLATE_KEYS)}."
            )
    return downloads, translations


def data_files(settings: Settings) -> list[Path]:
    named = [settings.validation_file]
    if settings.has_xlrc:
        named += [settings.train_translations, settings.validation_translations, settings.test_translations]
    paths = [*settings.train_file, *filter(None, [settings.test_file]), *(p for files in named for p in files.values())]
    return [Path(path).absolute() for path in paths]


def plan_preparation(recipe: Recipe, stages: Sequence[Stage]) -> Preparation:
    """What `stages` lack. A missing file that no step makes is an error."""
    downloads, translations = _steps(recipe)
    plan = Preparation()

    def need(path: Path, stage: Stage) -> None:
        if path.exists() or path in plan.translations:
            return
        if path in downloads:
            plan.downloads[path] = downloads[path]
        elif path in translations:
            step = translations.pop(path)
            need(step.data, stage)
            plan.translations[path] = step, stage.settings
            plan.models.setdefault(step.options["model"], None)
        else:
            raise UserError(f"{recipe.path}, stage {stage.name}: {path} does not exist, and no prepare step makes it.")

    for stage in stages:
        if stage.settings.model_name_or_path not in (str(other.run.model) for other in recipe.stages):
            plan.models[stage.settings.model_name_or_path] = stage.settings.model_revision
        for path in data_files(stage.settings):
            need(path, stage)
    return plan
