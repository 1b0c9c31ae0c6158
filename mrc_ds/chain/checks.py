"""Checks every stage before the first one trains, and finds those that have changed since they ran."""

import logging
import time
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mrc_ds.chain.preparation import Preparation, data_files, plan_preparation
from mrc_ds.chain.recipe import SUPERSEDED, Recipe, Stage
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.data.windows.windower import Windower
from mrc_ds.modeling.builder import ModelFolder, empty_encoder
from mrc_ds.runs.chains import ChainFolder
from mrc_ds.runs.ownership import Guard
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder
from mrc_ds.system.logs import quietly
from mrc_ds.training.checkpoints.store import Checkpoints
from mrc_ds.training.data import read_sets, report_reach
from mrc_ds.training.defaults import with_model_defaults
from mrc_ds.training.fingerprint import differences, fingerprint
from mrc_ds.training.plan import check_run_folder, resolve, spec_for
from mrc_ds.training.zero.config import load_zero

log = logging.getLogger(__name__)

SKIP, TRAIN, CHANGED = "skip", "train", "changed: needs --rerun"  # the fates of a stage


@contextmanager
def naming(stage: Stage) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"stage {stage.name}: {error}") from None


def is_finished(stage: Stage) -> bool:
    status = stage.run.read_status()
    return status is not None and status.state == "finished"


def check_settings(recipe: Recipe) -> None:
    """Needs no data and no model."""
    for stage in recipe.stages:
        with naming(stage):
            load_zero(resolve(stage.settings), begun=stage.run.has_begun())


def check_outputs(recipe: Recipe) -> None:
    """No stage may replace a user's file, or what any stage reads."""
    inputs = [str(recipe.path), *(path for stage in recipe.stages for path in stage.settings.paths())]
    inputs += [model.name for stage in recipe.stages for model in recipe.foreign_models(stage)]
    chain = ChainFolder(recipe.folder)
    Guard(inputs, recipe.stages[0].settings.overwrite).check(
        [chain.index], lambda _: chain.shipped_recipes() is not None
    )
    for stage in recipe.stages:
        with naming(stage):
            check_run_folder(stage.settings, further_inputs=[*inputs, recipe.stages[0].settings.model_name_or_path])


def check_inputs(recipe: Recipe, stages: Sequence[Stage], to_be_made: Set[Path] = frozenset()) -> None:
    """Holds each stage against its models, reads its files, and says how many of its answers are out of reach.

    Files still to be made are left out.
    """
    start = spec = None
    for stage in recipe.stages:
        settings = stage.settings
        with naming(stage), quietly():  # each stage reports on its data when it starts
            if not recipe.makes(settings.model_name_or_path) or (start is None and stage in stages):
                if stage not in stages and is_finished(stage):
                    continue
                folder = model_folder(settings.model_name_or_path, settings.model_revision)
                start = ModelFolder.open(folder, settings.trust_remote_code)
                spec = start.spec
            if start is None:
                continue
            start, spec = start.to_train(settings), spec_for(settings, spec)
            if stage not in stages:
                continue
            empty_encoder(start, spec, packed=settings.packed_encoder)
            for model in recipe.foreign_models(stage):
                model.technique.check_model(model.name)
            if not to_be_made.isdisjoint(data_files(settings)):
                settings = replace(settings, train_translations={}, validation_translations={}, test_translations={})
            if not to_be_made.isdisjoint(data_files(settings)):
                continue
            questions = read_sets(settings)
            windower = Windower(TextTokenizer.of(start.tokenizer(settings.do_lower_case)), spec.windows)
        if stage is not stages[0] or to_be_made:  # else it starts at once, and says so itself
            report_reach(questions, windower, settings.max_answer_length, f"Stage {stage.name}: ")


def _has_work(stage: Stage) -> bool:
    return is_finished(stage) or bool(Checkpoints(stage.run.checkpoints).steps())


def refuse_outdated(stages: Sequence[Stage], plan: Preparation) -> None:
    """A stage that has trained on a file could not go on once that is made again, so the user decides."""
    for stage in filter(_has_work, stages):
        if path := next((path for path in data_files(stage.settings) if path in plan.outdated), None):
            raise UserError(
                f"The stage {stage.name} ran with {path}, which is out of date, as {plan.outdated[path]}.\n"
                "Pass --rerun to make it again, and to train the stages that it changes. "
                f"The old results move to {SUPERSEDED}/."
            )


def first_changed(recipe: Recipe, *, on_job_node: bool = True) -> tuple[int, list[str]] | None:
    """The first stage whose stored work no longer follows from the recipe, and how it differs."""
    earlier_finished = True
    for number, stage in enumerate(recipe.stages):
        status = stage.run.read_status()
        if status and _has_work(stage):
            if not earlier_finished:
                return number, ["the stage before it has to run again"]
            with naming(stage):
                settings = stage.settings
                if not on_job_node:  # a login node cannot tell the default precision
                    settings = replace(settings, precision=settings.precision or status.fingerprint["precision"])
                if changed := differences(status.fingerprint, fingerprint(resolve(with_model_defaults(settings)))):
                    return number, changed
        earlier_finished = is_finished(stage)
    return None


def fates(recipe: Recipe) -> tuple[list[str], list[str]]:
    """What a run would do with each stage, and how the first changed one differs from its stored work."""
    can_tell = not plan_preparation(recipe, recipe.stages).lines()
    first, differences = (can_tell and first_changed(recipe, on_job_node=False)) or (len(recipe.stages), [])
    unchanged = [SKIP if is_finished(stage) else TRAIN for stage in recipe.stages[:first]]
    return unchanged + [CHANGED] * (len(recipe.stages) - first), differences


def settle_changes(recipe: Recipe, rerun: bool, *, on_job_node: bool = True) -> None:
    """Refuses to go on from changed stages, or with `rerun`, moves them and those after them out of the way."""
    found = first_changed(recipe, on_job_node=on_job_node)
    if found is None:
        return
    number, changes = found
    if not rerun:
        raise UserError(
            f"The stage {recipe.stages[number].name} in {recipe.folder} ran with other data or settings:\n  "
            + "\n  ".join(changes)
            + f"\nPass --rerun to train it and the later stages again. The old results move to {SUPERSEDED}/."
        )
    kept = recipe.folder / SUPERSEDED / time.strftime("%Y%m%d-%H%M%S")
    while kept.exists():
        kept = kept.with_name(kept.name + "+")
    kept.mkdir(parents=True)
    for stage in reversed(recipe.stages[number:]):
        if stage.run.path.exists():
            with stage.run.lock():
                stage.run.path.rename(kept / stage.name)
    log.info("Moved the old results, from the stage %s on, to %s.", recipe.stages[number].name, kept)
