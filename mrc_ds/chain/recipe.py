"""Recipes: shared settings, a list of stages, and the steps that make their files."""

import logging
import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from mrc_ds.runs.chains import ChainFolder
from mrc_ds.runs.folder import RunFolder
from mrc_ds.settings.flags import FIELDS, checked_layer, names_users_code, without_idle
from mrc_ds.settings.groups import Scoring, Settings
from mrc_ds.settings.schema import map_paths
from mrc_ds.system.cache import sample_folder, shipped
from mrc_ds.system.errors import UserError, check_format, suggest
from mrc_ds.system.values import NAME, convert, expand, read_yaml
from mrc_ds.training.techniques.lookup import NamedModel, named_models

log = logging.getLogger(__name__)

RECIPE_FORMAT = 1
DEFAULT_RECIPE = "xlrc_chain"
SUPERSEDED = "superseded"
_KEYS = (
    "format_version",
    "description",
    "extends",
    "needs_gpu",
    "settings",
    "stages",
    "prepare",
    "export",
    "paper",
    "published",
    "scorings",
)
Export = Literal["onnx", "int8"]
_FIRST_STAGE_ONLY = ("model_name_or_path", "model_revision")


@dataclass(frozen=True)
class Stage:
    name: str
    settings: Settings
    sbatch: str  # its own options when it is a job of its own

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.settings.output_dir))


@dataclass(frozen=True)
class Recipe:
    path: Path
    folder: Path  # where it writes
    description: str
    needs_gpu: bool
    stages: list[Stage]
    prepare: list[dict[str, Any]]
    export: Export | None  # what is made of the last stage's model, in a folder of that name beside it
    paper: Path | None  # the recipe that has the settings of the paper which this one follows
    published: dict[str, tuple[float, ...]]  # EM and F1 of the last stage, by scoring
    scorings: tuple[Scoring, ...]  # the rows that it gives in a table
    shipped: dict[str, Any]  # the shipped recipes that it was read from, which its folder stores

    def write_index(self) -> None:
        ChainFolder(self.folder).write(self.path.stem, [stage.name for stage in self.stages], self.shipped)

    def makes(self, model: str) -> bool:
        """Whether that is the model of one of its stages."""
        return any(model == str(stage.run.model) for stage in self.stages)

    def foreign_models(self, stage: Stage) -> list[NamedModel]:
        """Those that the stage's techniques learn from, and that no stage makes."""
        return [model for model in named_models(stage.settings) if not self.makes(model.name)]

    def stage(self, name: str) -> Stage:
        names = [stage.name for stage in self.stages]
        if name not in names:
            raise UserError(f"{self.path} has no stage {name}, only {', '.join(names)}.")
        return self.stages[names.index(name)]


def expand_path(path: str) -> str:
    """In a recipe, two variables have defaults."""
    defaults = {"MRC_DATA": "data", "MRC_SAMPLE": str(sample_folder())}
    return expand(path, defaults | {name: value for name, value in os.environ.items() if value})


def find_recipe(name: str, beside: Path = Path()) -> Path:
    """A file, or else a shipped recipe, such as `xlrc_chain` or `esp/cmrc_bert_esp`."""
    home = shipped("recipes")
    for path in (beside / name, home / name.removeprefix("recipes/")):
        for candidate in (path, Path(f"{path}.yaml")):
            if candidate.is_file():
                return candidate
    known = [str(path.relative_to(home).with_suffix("")) for path in sorted(home.rglob("*.yaml"))]
    raise UserError(f"The recipe {name} is neither a file nor one that ships.{suggest(name, known)}")


def _is_shipped(path: Path) -> bool:
    return path.resolve().is_relative_to(shipped("recipes"))


def _document(path: Path, kept: dict[str, Any]) -> dict[str, Any]:
    """A chain goes on under the shipped recipes that it began with, which are `kept`. Any other one joins those."""
    document = read_yaml(path)
    if not _is_shipped(path):
        return document
    if kept.setdefault(name := str(path.resolve().relative_to(shipped("recipes"))), document) != document:
        log.warning(
            "This chain began before the recipe %s changed, and keeps the settings that it began with. "
            "For the new ones, choose another --output_dir.",
            path.stem,
        )
    return dict(kept[name])


def _read(path: Path, kept: dict[str, Any], users_code: bool, seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file with what it `extends`: that one's settings and steps, and its stages of the same names."""
    document = _document(path, kept)
    for key in document:
        if key not in _KEYS:
            hint = " Settings go under `settings`." if key in FIELDS else suggest(key, _KEYS)
            raise UserError(f"{path}: a recipe has no key {key}.{hint}")
    check_format(convert(document.get("format_version", 1), int, f"{path}: format_version"), RECIPE_FORMAT, path)
    for key, kind in (("settings", dict), ("published", dict), ("stages", list), ("prepare", list)):
        value = document[key] = document.get(key) or kind()
        if not isinstance(value, kind) or (kind is list and not all(isinstance(item, dict) for item in value)):
            raise UserError(f"{path}: {key} must be {'a list of mappings' if kind is list else 'a mapping'}.")
    users_code = users_code or names_users_code(document["settings"], *document["stages"])
    if "paper" in document:
        document["paper"] = find_recipe(convert(document["paper"], str, f"{path}: paper"), path.parent)
    elif document["published"]:
        document["paper"] = path
    base = None
    if "extends" in document:
        if path.resolve() in seen:
            raise UserError(f"{path} extends itself.")
        extended = find_recipe(convert(document["extends"], str, f"{path}: extends"), path.parent)
        base = _read(extended, kept, users_code, (*seen, path.resolve()))
        users_code = base["users_code"]
    document |= {"users_code": users_code, "settings": checked_layer(document["settings"], str(path), users_code)}
    stages: dict[str, dict[str, Any]] = {}
    for entry in map(dict, document["stages"]):
        name = entry.pop("name", None)
        if not isinstance(name, str) or not NAME.fullmatch(name) or name in (*stages, SUPERSEDED):
            raise UserError(f"{path}: each stage needs a name of its own, of letters, digits, - and _, not {name!r}.")
        options = {"sbatch": convert(entry.pop("sbatch"), str, f"{path}: sbatch")} if "sbatch" in entry else {}
        stages[name] = checked_layer(entry, f"{path}, stage {name}", users_code) | options
    document["stages"] = stages
    if base is None:
        return document
    if stages and (dropped := [name for name in base["stages"] if name not in stages]) and not _is_shipped(path):
        log.warning(
            "%s lists its own stages, so it drops %s of the recipe that it extends. To keep one, add {name: %s}.",
            *(path, ", ".join(dropped), dropped[0]),
        )
    return {
        **{key: base[key] for key in ("needs_gpu", "scorings", "paper", "export") if key in base},
        **document,
        "settings": base["settings"] | document["settings"],
        "prepare": base["prepare"] + document["prepare"],
        "stages": {name: base["stages"].get(name, {}) | own for name, own in stages.items()} or base["stages"],
    }


def _with_stages_as_models(settings: Settings, earlier: Sequence[Stage], all_stages: Container[str]) -> Settings:
    """Where a technique's setting names an earlier stage, that stands for its model."""
    made = {stage.name: str(stage.run.model) for stage in earlier}
    lists: dict[str, tuple[str, ...]] = {}
    for name, key, _ in named_models(settings):
        if name in all_stages and name not in made:
            raise UserError(f"the stage {name} cannot be its {key}, as it does not come before it.")
        lists[key] = (*lists.get(key, ()), made.get(name, name))
    return replace(settings, technique_options=settings.technique_options | lists)


def load_recipe(name: str, output_dir: str | None, flags: Mapping[str, Any]) -> Recipe:
    """`flags` holds `KEY` for every stage and `STAGE.KEY` for one."""
    path = find_recipe(name)
    folder = Path(expand(output_dir or f"runs/{path.stem}"))
    kept = ChainFolder(folder).shipped_recipes() or {}
    document = _read(path, kept, names_users_code(flags))
    if not document["stages"]:
        raise UserError(f"{path} has no stages.")
    by_stage: dict[str, dict[str, Any]] = {stage: {} for stage in ("", *document["stages"])}
    for flag, value in flags.items():
        stage, _, key = flag.rpartition(".")
        if stage not in by_stage:  # a shell user writes - and _ alike
            stage = next((name for name in by_stage if name.replace("-", "_") == stage.replace("-", "_")), stage)
        if stage not in by_stage:
            raise UserError(f"--{flag}: {path} has no stage {stage}, only {', '.join(document['stages'])}.")
        by_stage[stage][key] = value

    stages: list[Stage] = []
    by_stage = {stage: checked_layer(layer, users_code=document["users_code"]) for stage, layer in by_stage.items()}
    # A setting for all stages, such as the teachers' weight, may suit only some of them.
    layers = document["settings"], *document["stages"].values(), *by_stage.values()
    switches = {name for layer in layers for name in layer}
    for stage, own in document["stages"].items():
        shared, for_all = dict(document["settings"]), by_stage[""]
        if stages:
            shared["model_name_or_path"] = str(stages[-1].run.model)
            shared.pop("model_revision", None)
            for_all = {key: value for key, value in for_all.items() if key not in _FIRST_STAGE_ONLY}
        values = without_idle(shared | own | for_all | by_stage[stage], switches) | by_stage[stage]
        sbatch = values.pop("sbatch", "")
        if "output_dir" in values:
            raise UserError(f"{path}: a stage writes to a folder of its own name. Pass the chain's as --output_dir.")
        try:
            paths = [key for key in values if key in FIELDS and FIELDS[key].metadata.get("path")]
            values |= {key: map_paths(values[key], expand_path) for key in paths}
            settings = Settings(**values, output_dir=str(folder / stage))
            settings = _with_stages_as_models(settings, stages, document["stages"])
            settings.check_complete()
        except UserError as error:
            raise UserError(f"{path}, stage {stage}: {error}") from None
        stages.append(Stage(stage, settings, sbatch))
    return Recipe(
        path,
        folder,
        convert(document.get("description", path.stem), str, f"{path}: description"),
        convert(document.get("needs_gpu", False), bool, f"{path}: needs_gpu"),
        stages,
        document["prepare"],
        convert(document.get("export"), Export | None, f"{path}: export"),
        document.get("paper"),
        {key: convert(pair, tuple[float, ...], f"{path}: published") for key, pair in document["published"].items()},
        convert(document.get("scorings"), tuple[Scoring, ...], f"{path}: scorings"),
        kept,
    )
