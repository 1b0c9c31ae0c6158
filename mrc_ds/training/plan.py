"""Resolves and checks a run's settings, before any work."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mrc_ds.encoders.choosing import encoder_class
from mrc_ds.heads.lookup import complete, head_class
from mrc_ds.modeling.builder import ModelFolder
from mrc_ds.outputs.lookup import users_outputs
from mrc_ds.runs import migrations
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.ownership import Guard, check_run
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.flags import FIELDS
from mrc_ds.settings.groups import (
    DATA_FILES,
    VALIDATION_SEED,
    AnswerSettings,
    EncoderSettings,
    Precision,
    Settings,
    WindowSettings,
)
from mrc_ds.settings.head import AUTO, HeadSettings
from mrc_ds.settings.schema import map_paths
from mrc_ds.system import ranks
from mrc_ds.system.devices import has_bf16
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder
from mrc_ds.training.techniques.lookup import technique_classes, with_technique_settings
from mrc_ds.training.zero.config import load_zero

log = logging.getLogger(__name__)


def resolve(settings: Settings) -> Settings:
    """Fills in the defaults that depend on the machine, the head or the techniques, and makes local paths absolute.

    It opens no model. `with_model_defaults` comes before it wherever the starting model is at hand.
    """
    settings.check_complete()
    settings = with_kept_settings(settings)
    if settings.validation_fraction and settings.validation_seed is None:
        settings = replace(settings, validation_seed=VALIDATION_SEED)
    paths = {name: map_paths(getattr(settings, name), os.path.abspath) for name in (*DATA_FILES, "output_dir")}
    for name in ("model_name_or_path", "deepspeed", "dataset_name"):
        if os.path.exists(getattr(settings, name) or ""):
            paths[name] = os.path.abspath(getattr(settings, name))
    settings = with_technique_settings(settings)
    users_outputs(settings.outputs)  # refuses a class that is none
    located = {name: map_paths(value, _located) for name, value in _technique_paths(settings).items()}
    return replace(
        complete(settings),
        technique_options=settings.technique_options | located,
        learning_rate=rate_for(settings, otherwise=settings.peak_rate),
        precision=settings.precision or _usual_precision(RunFolder(Path(settings.output_dir))),
        scoring=settings.scoring or head_class(settings.head).default_scoring,
        **paths,
    )


def with_kept_settings(settings: Settings) -> Settings:
    """A run that an earlier release began keeps those of that release's defaults without which it could not go on."""
    run = RunFolder(Path(settings.output_dir))
    kept = migrations.kept_by_run(run.stored_choices()) if run.has_work() else {}
    return replace(settings, **{name: kept[name] for name in kept if getattr(settings, name) == FIELDS[name].default})


def rate_for(settings: Settings, otherwise: float) -> float:
    """The rate that was given, else a technique's own. Those defaults are for weights as large as BERT's."""
    if settings.learning_rate is not None:
        return settings.learning_rate
    rates = (technique.default_learning_rate for technique in technique_classes(settings))
    return next(filter(None, rates), otherwise)


def _located(name: str) -> str:
    """A name that is no path may be one on the Hub."""
    return os.path.abspath(name) if os.path.exists(name) else name


def _technique_paths(settings: Settings) -> dict[str, Any]:
    """The techniques' settings that name files or folders, such as the teachers."""
    groups = [settings.part(technique.settings_group) for technique in technique_classes(settings)]
    return {
        name: getattr(group, name)
        for group in groups
        for name, item in group.declared().items()
        if item.metadata.get("path")
    }


def _is_on_gpu() -> bool:
    return ranks.device().type == "cuda"


def _trained_in(run: RunFolder) -> str | None:
    """The precision of the work that a run has done. None if it has none to keep, and so may start again in another."""
    return run.stored_choices().get("precision") if run.has_work() else None


def _usual_precision(run: RunFolder) -> Precision:
    if not _is_on_gpu():
        return "fp32"
    return "bf16" if _trained_in(run) == "bf16" else "fp16"


def prefers_bf16(settings: Settings) -> bool:
    """For a run that was given no precision. This may download the model, so only one rank asks."""
    if not _is_on_gpu() or _trained_in(RunFolder(Path(settings.output_dir))):
        return False
    path = model_folder(settings.model_name_or_path, settings.model_revision)
    if not ModelFolder.open(path, settings.trust_remote_code, with_conventions=False).may_overflow_fp16:
        return False
    try:
        load_zero(replace(settings, precision="bf16"), begun=True)
    except UserError:  # the user's DeepSpeed file asks for fp16
        return False
    if not (possible := has_bf16(ranks.device())):
        log.warning("This model is safer in bf16, which this card lacks. If fp16 overflows, pass --precision fp32.")
    return possible


def reads_translations(settings: Settings) -> bool:
    """Whether anything in the run does: the model, or a technique alone."""
    return model_reads_translations(settings) or any(own.reads_translations for own in technique_classes(settings))


def model_reads_translations(settings: Settings) -> bool:
    """Until the head is known, it may."""
    return settings.head == AUTO or head_class(settings.head).reads_translations or reads_translation_labels(settings)


def reads_translation_labels(settings: Settings) -> bool:
    return any(technique.reads_translation_labels for technique in technique_classes(settings))


def check_run_folder(settings: Settings, config_file: str | None = None, further_inputs: Iterable[Any] = ()) -> None:
    inputs = [
        *settings.paths(),
        settings.model_name_or_path,
        settings.dataset_name,
        settings.deepspeed,
        *further_inputs,
    ]
    for paths in _technique_paths(settings).values():
        map_paths(paths, inputs.append)
    further_sets = [*list(settings.validation_file)[1:], *settings.test_files]
    run, guard = RunFolder(Path(settings.output_dir)), Guard(inputs, settings.overwrite)
    check_run(run, further_sets, guard, config_file)
    folders = [run.path / technique.folder for technique in technique_classes(settings) if technique.folder]
    if taken := [path for path in folders if path in run.own_paths() or folders.count(path) > 1]:
        raise UserError(f"A technique would write to {taken[0]}, which has another use. Give it another `folder`.")
    guard.check(folders, lambda _: run.has_begun())  # what is in such a folder by the end is moved aside, not lost


def spec_for(settings: Settings, earlier: ModelSpec | None) -> ModelSpec:
    """The model to train, but for what only its data can tell: whether it abstains, or says yes and no."""
    languages = set()
    if head_class(settings.head).reads_translations:
        languages = {*settings.train_translations, *(earlier.languages if earlier else ())}
        unknown = sorted({*settings.validation_translations, *settings.test_translations} - languages)
        if unknown and not settings.xlrc_carry:  # answers can be carried from any language
            raise UserError(
                f"The validation or test translations include {', '.join(unknown)}, which the model never trains on. "
                "Add it to --train_translations, or leave it out."
            )
    return ModelSpec(
        settings.part(HeadSettings),
        settings.part(WindowSettings),
        settings.part(AnswerSettings),
        languages=tuple(sorted(languages)),
        precision=settings.precision or "fp32",
        outputs=settings.outputs,
    )


def starting_model(path: Path, settings: EncoderSettings, stored: dict[str, Any]) -> ModelFolder:
    """As the run with that fingerprint trains it."""
    if migrations.reads_without_conventions(stored):  # they can add layers, for which its checkpoints have no weights
        return ModelFolder.open(path, settings.trust_remote_code, with_conventions=False)
    return ModelFolder.open(path, settings.trust_remote_code).to_train(settings)


def runs_packed(settings: EncoderSettings, start: ModelFolder, stored: dict[str, Any], *, resumes: bool) -> bool:
    """A checkpoint loads only into the same parameters, so a run that began padded stays so. `stored` notes it."""
    can_pack = encoder_class(start.config, settings.packed_encoder).packed
    return bool(
        stored.setdefault(
            "runs_packed", can_pack and (not resumes or start.config.model_type in migrations.FIRST_PACKED)
        )
    )


def warn_of_waste(settings: Settings) -> None:
    if ranks.size() > settings.batch_size:
        log.warning(
            "There are %d ranks but only %d windows in a batch, so some ranks idle. Raise --batch_size or use fewer.",
            *(ranks.size(), settings.batch_size),
        )
    if (settings.per_device_train_batch_size or 0) > settings.batch_size:
        log.warning(
            "--per_device_train_batch_size is %d, but it only limits a pass: a step has --batch_size windows, %d.",
            *(settings.per_device_train_batch_size, settings.batch_size),
        )
    if not reads_translations(settings) and (settings.train_translations or settings.validation_translations):
        log.warning("The %s head reads no translations, so they are ignored without --xlrc_carry.", settings.head)
    if (
        model_reads_translations(settings)
        and settings.train_translations
        and settings.validation_file
        and not settings.validation_translations
    ):
        log.warning("There are no --validation_translations, so the validation scores may be lower.")
