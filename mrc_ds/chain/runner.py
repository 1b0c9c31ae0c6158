"""Runs a recipe's stages in order, in this process and its fellow ranks."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial

from mrc_ds.chain.checks import (
    check_inputs,
    check_outputs,
    check_settings,
    is_finished,
    naming,
    refuse_outdated,
    settle_changes,
)
from mrc_ds.chain.export import check_export, export
from mrc_ds.chain.preparation import plan_preparation
from mrc_ds.chain.recipe import Recipe, Stage
from mrc_ds.data.reading.files import open_dataset
from mrc_ds.runs.chains import ChainFolder
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import value_digest
from mrc_ds.training.checkpoints.resume import repair_status
from mrc_ds.training.fit import fit
from mrc_ds.training.plan import resolve
from mrc_ds.training.tracking import ChainPlace
from mrc_ds.training.zero import backend

log = logging.getLogger(__name__)


def as_flags(flags: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


def fetch(recipe: Recipe) -> None:
    """Downloads the sets and models, for compute nodes that have no network. It translates nothing."""
    check_settings(recipe)
    plan = plan_preparation(recipe, recipe.stages)
    plan.fetch(None)
    for stage in recipe.stages:
        if stage.settings.dataset_name:
            open_dataset(stage.settings.dataset_name, stage.settings.dataset_config_name)
    log.info("All that needs the network is here. The job has %d translations left to make.", len(plan.translations))


def prepare_files(recipe: Recipe, fetch_command: str) -> None:
    """Downloads and translates what the stages lack, on all ranks together, and trains nothing."""
    ranks.join(max(stage.settings.ddp_timeout for stage in recipe.stages))
    plan = ranks.on_main(lambda: plan_preparation(recipe, recipe.stages))
    ranks.on_main(lambda: plan.fetch(fetch_command))
    plan.translate(ChainFolder(recipe.folder))


def run_chain(recipe: Recipe, fetch_command: str, *, only: str | None = None, rerun: bool = False) -> str:
    """Trains the stages that are not finished, or `only` one. Returns the table of their scores.

    `fetch_command` is what the user should run on a login node if this one turns out to be offline.
    """
    folder = ChainFolder(recipe.folder)
    chosen = [recipe.stage(only)] if only else recipe.stages
    check_settings(recipe)
    check_export(recipe)
    if recipe.needs_gpu and ranks.device().type != "cuda":
        how = "Ask Slurm for some, as in `sbatch --gpus-per-node=4 --cpus-per-gpu=4 …`." * (
            "SLURM_JOB_ID" in os.environ
        )
        log.warning("This recipe is made for GPUs and there is none, so it may take weeks. %s", how)
    ranks.join(max(stage.settings.ddp_timeout for stage in recipe.stages))
    ranks.on_main(lambda: check_outputs(recipe))
    with ranks.held_by_main(folder.lock):
        _prepare(recipe, chosen, fetch_command, rerun)
        for stage in chosen:
            with folder.noting_progress(f"Stage {stage.name}"):
                _run_stage(recipe, stage)
        if chosen[-1] is recipe.stages[-1]:
            ranks.on_main(lambda: export(recipe))
    return folder.status_table()


def _prepare(recipe: Recipe, chosen: Sequence[Stage], fetch_command: str, rerun: bool) -> None:
    """What can fail quickly comes before what takes long. A stage's own job also prepares for the later ones."""
    for stage in recipe.stages:
        ranks.on_main(partial(repair_status, stage.run))
    onward = recipe.stages[recipe.stages.index(chosen[0]) :]
    for earlier in recipe.stages[: -len(onward)]:
        if not ranks.on_main(partial(is_finished, earlier)):
            raise UserError(f"The stage {chosen[0].name} cannot run before {earlier.name} is finished.")
    plan = ranks.on_main(lambda: plan_preparation(recipe, onward))
    if not rerun:
        ranks.on_main(lambda: refuse_outdated(onward, plan))
    if not plan.lines():
        ranks.on_main(lambda: settle_changes(recipe, rerun))
    pending = ranks.on_main(lambda: [stage for stage in onward if not is_finished(stage)])
    for stage in pending:
        with naming(stage):
            backend.check_precision(resolve(stage.settings).precision or "fp32")
    if pending or plan.lines():
        ranks.on_main(lambda: plan.fetch(fetch_command))
        ranks.on_main(lambda: check_inputs(recipe, pending, set(plan.translations)))
    ranks.on_main(recipe.write_index)  # so that `status` knows the chain while it translates
    if plan.lines():
        plan.translate(ChainFolder(recipe.folder))
        ranks.on_main(lambda: settle_changes(recipe, rerun))
        ranks.on_main(lambda: check_inputs(recipe, [stage for stage in onward if not is_finished(stage)]))


def _run_stage(recipe: Recipe, stage: Stage) -> None:
    if ranks.on_main(lambda: is_finished(stage)):
        log.info("The stage %s is finished, and is skipped.", stage.name)
        return
    before = recipe.stages[: recipe.stages.index(stage)]
    statuses = ranks.on_main(lambda: [earlier.run.read_status() for earlier in before])
    done = list(filter(None, statuses))
    log.info("Stage %s, %d of %d.", stage.name, len(before) + 1, len(recipe.stages))
    place = ChainPlace(
        group=f"{recipe.folder.resolve().name}-{value_digest(str(recipe.folder.resolve()))[:6]}",
        steps_before=sum(status.total_steps for status in done),
        earlier_wandb_id=done[-1].wandb_id if done else None,
    )
    with naming(stage):
        fit(stage.settings, chain=place)
