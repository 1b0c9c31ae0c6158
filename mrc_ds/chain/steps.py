"""The kinds of `prepare` step that make a file with a model, and reading them from a recipe."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from mrc_ds.chain.recipe import Recipe, expand_path
from mrc_ds.data.download import files_of
from mrc_ds.data.examples import Example
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.generation.job import Generation
from mrc_ds.language_models.endpoint import Endpoint
from mrc_ds.runs.ownership import is_ours
from mrc_ds.settings.generation import GenerationSettings
from mrc_ds.settings.groups import DataSettings, FileSettings, Precision
from mrc_ds.system.errors import UserError
from mrc_ds.system.logs import quietly
from mrc_ds.system.values import convert
from mrc_ds.translation import aligner
from mrc_ds.translation.job import translate_examples
from mrc_ds.translation.provenance import Standing, standing

log = logging.getLogger(__name__)

_NAMING_KEYS = ("model", "endpoint", "examples", "questions", "check")  # in which variables are expanded


@dataclass(frozen=True)
class Step:
    input_keys: ClassVar[tuple[str, ...]]  # the first is the name of the action
    required: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[dict[str, Any]]  # with their types

    inputs: list[Path]
    options: dict[str, Any]

    @property
    def action(self) -> str:
        return self.input_keys[0]

    @property
    def model(self) -> str:
        return str(self.options.get("model", aligner.DEFAULT_MODEL))

    @property
    def models_here(self) -> dict[str, str | None]:
        """Those that it loads, with their revisions."""
        own = {} if self.options.get("endpoint") else {self.model: self.options.get("model_revision")}
        return own | ({self.options["check"]: None} if self.options.get("check") else {})

    def standing(self, output: Path, settings: DataSettings) -> Standing:
        return standing(output, self.inputs, **settings.reading())

    def expected(self, output: Path, settings: DataSettings) -> list[Example] | None:
        """Examples as large as those that it will write. None if they are like those of its last input."""
        return None

    def run(self, output: Path, settings: DataSettings) -> None:
        """On all ranks together."""
        raise NotImplementedError

    def _arguments(self) -> dict[str, Any]:
        return {"revision" if key == "model_revision" else key: value for key, value in self.options.items()}


class Translate(Step):
    input_keys, required = ("translate",), ("model", "source", "target")
    optional: ClassVar[dict[str, Any]] = {"batch_size": int, "num_beams": int, "model_revision": str}
    optional |= {"endpoint": str, "concurrency": int, "timeout": float}

    def run(self, output: Path, settings: DataSettings) -> None:
        examples = read_files(self.inputs, Use.TRANSLATE, **settings.reading()).examples
        translate_examples(examples, output, inputs=self.inputs, reading=settings.reading(), **self._arguments())


class Align(Step):
    input_keys = ("align", "translation")
    optional: ClassVar[dict[str, Any]] = {"model": str, "model_revision": str, "min_confidence": float}
    optional |= {"batch_size": int, "precision": Precision}

    def run(self, output: Path, settings: DataSettings) -> None:
        aligner.align_files(self.inputs[:1], self.inputs[1], output, **self._arguments(), **settings.reading())


class Generate(Step):
    input_keys, required = ("generate",), ("model",)
    optional: ClassVar[dict[str, Any]] = {name: item.type for name, item in GenerationSettings.declared().items()}

    def standing(self, output: Path, settings: DataSettings) -> Standing:
        is_outdated = Generation(**self.options).is_outdated(self.inputs, output)
        return Standing(f"{self.inputs[0]} or the step has changed since" if is_outdated else None, not is_ours(output))

    def expected(self, output: Path, settings: DataSettings) -> list[Example]:
        with quietly():
            return Generation(**self.options).expected(self.inputs, output, FileSettings(**settings.reading()))

    def run(self, output: Path, settings: DataSettings) -> None:
        summary = Generation(**self.options).run(self.inputs, output, FileSettings(**settings.reading()))
        log.info("Generated: %s", summary)


def steps_of(recipe: Recipe) -> tuple[dict[Path, str], dict[Path, Step]]:
    """The address of each file that the recipe downloads, and the step that makes each other one."""
    downloads, made = dict[Path, str](), dict[Path, Step]()
    for number, given in enumerate(recipe.prepare, 1):
        where = f"{recipe.path}, prepare step {number}"
        if "download" in given and set(given) <= {"download", "output_dir"}:
            folder = Path(expand_path(convert(given.get("output_dir", "${MRC_DATA}"), str, where))).absolute()
            for name in convert(given["download"], tuple[str, ...], where):
                downloads |= files_of(name, folder)
        else:
            made |= _step_of(given, where)
    return downloads, made


def _step_of(given: Mapping[str, Any], where: str) -> dict[Path, Step]:
    kind = next((kind for kind in (Translate, Generate, Align) if kind.input_keys[0] in given), Translate)
    needed = [*kind.input_keys, *kind.required, "output"]
    if not set(needed) <= set(given) <= {*needed, *kind.optional}:
        raise UserError(f"{where} has the keys {', '.join(given)}. It needs download, or all of {', '.join(needed)}.")
    options = {key: convert(value, kind.optional.get(key, str), f"{where}: {key}") for key, value in given.items()}
    options |= {key: expand_path(options[key]) for key in _NAMING_KEYS if options.get(key)}
    *inputs, output = (Path(expand_path(options.pop(key))).absolute() for key in (*kind.input_keys, "output"))
    if options.get("endpoint"):
        Endpoint(options["model"], options["endpoint"])  # refuses a URL that may not be shown
    return {output: kind(inputs, options)}
