"""`chain --dry_run`: what a chain would do and what that costs. It writes nothing and downloads nothing."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from tqdm import tqdm

from mrc_ds.chain.checks import CHANGED, SKIP, check_settings, fates, naming
from mrc_ds.chain.cost import Costs, StageCost
from mrc_ds.chain.preparation import plan_preparation
from mrc_ds.chain.recipe import Recipe, Stage, load_recipe
from mrc_ds.data.windows.cache import cache_folder
from mrc_ds.runs.tables import table
from mrc_ds.settings.flags import is_free
from mrc_ds.settings.groups import DATA_FILES
from mrc_ds.settings.schema import map_paths
from mrc_ds.system.cache import cache_root
from mrc_ds.training.plan import resolve


def describe_plan(recipe: Recipe) -> str:
    check_settings(recipe)
    costs = Costs(recipe, plan_preparation(recipe, recipe.stages))
    planned, differences = fates(recipe)
    rows, pending = [], {}
    for stage, fate in zip(recipe.stages, planned, strict=True):
        with naming(stage):
            settings, cost = stage.settings, costs.of_stage(stage, is_changed=fate == CHANGED)
        if fate != SKIP:
            pending[stage.name] = cost
        steps = "unknown" if cost.steps is None else cost.steps if cost.are_steps_exact else f"~{_rounded(cost.steps)}"
        data = ", ".join(filter(None, [settings.dataset_name, *settings.train_file, *settings.unlabelled_file]))
        rows.append([stage.name, fate, settings.head, settings.batch_size, settings.max_seq_length, steps, data])
    parts = [
        recipe.description,
        "\n".join([table(["stage", "plan", "head", "batch", "length", "steps", "data"], rows), *differences]),
        _models(recipe, costs),
        _files(costs),
        _disk(recipe, costs, pending),
        _host_memory(costs, list(pending.values())),
        _departures(recipe),
        "A figure with ~ is an estimate.",
    ]
    return "\n\n".join(filter(None, parts))


def _rounded(count: float) -> int:
    """To two digits, which is all that an estimate has."""
    return int(float(f"{count:.2g}"))


def _bytes(count: float, is_estimate: bool = True) -> str:
    return "~" * is_estimate + str(tqdm.format_sizeof(count, "B")) if count else "nothing"


def _models(recipe: Recipe, costs: Costs) -> str:
    uses: dict[str, list[str]] = {name: [] for name in costs.models}
    for stage in recipe.stages:
        uses.get(stage.settings.model_name_or_path, []).append(f"starts {stage.name}")
        for model in recipe.foreign_models(stage):
            uses.get(model.name, []).append(f"teaches {stage.name}")
    for step, _ in costs.plan.translations.values():
        for name in step.models_here:
            uses[name].append(f"{step.action}s" if name == step.model else "checks")
    rows = []
    for name, size in costs.models.items():
        weights = f"{'~' * bool(size.download)}{size.weights / 1e6:.4g} million" if size else "unknown"
        download = _bytes(size.download, size.is_estimate) if size else "unknown"
        rows.append([name, ", ".join(dict.fromkeys(uses[name])), weights, download])
    unknown = ["The disk and memory below leave out a model whose size is unknown."] * (None in costs.models.values())
    return "\n".join([table(["model", "use", "weights", "to download"], rows), *unknown])


def _new_files(costs: Costs) -> dict[Path, float]:
    """The size of each, in the order of `Preparation.lines`."""
    settings = costs.recipe.stages[0].settings
    sizes = {path: costs.set_size(path, settings).size for path in costs.plan.downloads}
    return sizes | {path: costs.set_size(path, own).size for path, (_, own) in costs.plan.translations.items()}


def _files(costs: Costs) -> str:
    sizes = _new_files(costs).values()
    return "\n".join(f"{line} ({_bytes(size)})" for line, size in zip(costs.plan.lines(), sizes, strict=True))


def _disk(recipe: Recipe, costs: Costs, pending: Mapping[str, StageCost]) -> str:
    needs: dict[tuple[str, Path], float] = {}

    def add(what: str, folder: Path, size: float) -> None:
        needs[what, folder] = needs.get((what, folder), 0) + size

    if files := _new_files(costs):
        add("data", Path(os.path.commonpath([path.parent for path in files])), sum(files.values()))
    add("models", Path(constants.HF_HUB_CACHE), sum(size.download for size in costs.models.values() if size))
    for name, cost in pending.items():
        add("windows", cache_folder(recipe.stage(name).settings.cache_dir), cost.windows_cache)
    at_most = sum(cost.kept for cost in pending.values()) + max((cost.passing for cost in pending.values()), default=0)
    add("runs, with their checkpoints", recipe.folder, at_most)
    rows = [[what, folder, _bytes(size), _bytes(_free(folder), False)] for (what, folder), size in needs.items()]
    others = f"Builds and other caches go to {cache_root()}. MRC_CACHE moves them, the models and the windows."
    return "\n".join([table(["disk", "where", "needs", "free"], rows), others])


def _free(folder: Path) -> int:
    return shutil.disk_usage(next(filter(Path.exists, [folder.absolute(), *folder.absolute().parents]))).free


def _host_memory(costs: Costs, pending: Sequence[StageCost]) -> str:
    if not pending:
        return ""
    each = max(costs.of_preparation(), *(cost.host_memory for cost in pending))
    if offloaded := max(cost.offloaded for cost in pending):
        line = f"Host memory: {_bytes(each)} for each GPU, and {_bytes(offloaded)} for offload, shared among the nodes."
    else:
        line = f"Host memory: {_bytes(each)} for each GPU, as in `sbatch --mem-per-gpu={math.ceil(each / 2**30)}G`."
    without = f" Without a GPU, {_bytes(max(cost.on_a_cpu for cost in pending))}."
    return line + without * (not costs.recipe.needs_gpu)


def _departures(recipe: Recipe) -> str:
    """The stages are held to those of the same names in the paper's recipe."""
    if recipe.paper is None:
        return ""
    paper = load_recipe(str(recipe.paper), str(recipe.folder), {})
    theirs, ours = ({stage.name: _choices(stage, own) for stage in own.stages} for own in (paper, recipe))
    stages_of: dict[tuple[str, str, str], list[str]] = {}
    for stage in (stage for stage in ours if stage in theirs):
        for name in dict.fromkeys([*ours[stage], *theirs[stage]]):
            if (here := ours[stage].get(name, "-")) != (there := theirs[stage].get(name, "-")):
                stages_of.setdefault((name, here, there), []).append(stage)
    lines = [f"The paper has no stage {stage}." for stage in ours if stage not in theirs]
    lines += [f"The paper's stage {stage} is left out." for stage in theirs if stage not in ours]
    if stages_of:
        rows = [[*difference, ", ".join(stages)] for difference, stages in stages_of.items()]
        lines.append(table(["setting", "here", "in the paper", "stages"], rows))
    if not lines:
        return "It has the paper's settings."
    return "\n".join([f"It departs from the paper's recipe, {recipe.paper.parent.name}/{recipe.paper.stem}:", *lines])


def _choices(stage: Stage, recipe: Recipe) -> dict[str, str]:
    """The settings that bear on a stage's result, as text. Files go by their names, wherever they lie."""
    values: dict[str, Any] = resolve(stage.settings).values() | {"precision": stage.settings.precision}
    values |= {name: map_paths(values[name], lambda path: Path(path).name) for name in DATA_FILES}
    if recipe.makes(stage.settings.model_name_or_path):
        values["model_name_or_path"] = "the stage before"
    if values["doc_step"]:
        del values["doc_stride"]
    return {name: _as_text(value) for name, value in values.items() if not is_free(name)}


def _as_text(value: Any) -> str:
    if isinstance(value, dict | tuple):
        return ", ".join(value.values() if isinstance(value, dict) else value) or "-"
    return "-" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
