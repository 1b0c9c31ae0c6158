"""Resolves and checks a run's settings, before any work."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mrc_ds.encoders.choosing import encoder_class, packed_in_first_release
from mrc_ds.heads.lookup import complete, head_class
from mrc_ds.modeling.builder import ModelFolder
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.ownership import check_run
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.flags import FIELDS, FORMERLY
from mrc_ds.settings.groups import DATA_FILES, AnswerSettings, EncoderSettings, Precision, Settings, WindowSettings
from mrc_ds.settings.head import HeadSettings
from mrc_ds.settings.schema import map_paths
from mrc_ds.system import ranks
from mrc_ds.system.devices import has_bf16
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder
from mrc_ds.system.outputs import Guard
from mrc_ds.training.techniques.lookup import technique_classes, with_technique_settings
from mrc_ds.training.zero.config import load_zero

log = logging.getLogger(__name__)


def resolve(settings: Settings) -> Settings:
    """Fills in the defaults that depend on the machine, the head or the techniques, and makes local paths absolute."""
    settings.check_complete()
    if begun := RunFolder(Path(settings.output_dir)).stored_choices():  # a default may have changed since
        stored = {name: begun.get(name, value) for name, value in FORMERLY.items()}
        own = {name: stored.pop(name) for name in Settings.declared() if name in stored}
        kept = {name: value for name, value in own.items() if getattr(settings, name) == FIELDS[name].default}
        settings = replace(settings, **kept, head_options=stored | settings.head_options)
    paths = {name: map_paths(getattr(settings, name), os.path.abspath) for name in (*DATA_FILES, "output_dir")}
    for name in ("model_name_or_path", "deepspeed", "dataset_name"):
        if os.path.exists(getattr(settings, name) or ""):
            paths[name] = os.path.abspath(getattr(settings, name))
    settings = with_technique_settings(settings)
    located = {name: map_paths(value, _located) for name, value in _technique_paths(settings).items()}
    rates = (technique.default_learning_rate for technique in technique_classes(settings))
    usual_rate = next(filter(None, rates), settings.peak_rate)
    return replace(
        complete(settings),
        technique_options=settings.technique_options | located,
        learning_rate=usual_rate if settings.learning_rate is None else settings.learning_rate,
        precision=settings.precision or _usual_precision(RunFolder(Path(settings.output_dir))),
        scoring=settings.scoring or head_class(settings.head).default_scoring,
        **paths,
    )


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
    status = run.read_status()
    has_work = any(run.checkpoints.glob("step-*")) or (status and (status.step or status.state == "finished"))
    return run.stored_choices().get("precision") if has_work else None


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
    return head_class(settings.head).reads_translations or reads_translation_labels(settings)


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
    )


def runs_packed(settings: EncoderSettings, start: ModelFolder, stored: dict[str, Any], *, resumes: bool) -> bool:
    """A checkpoint loads only into the same parameters, so a run that began padded stays so. `stored` notes it."""
    can_pack = encoder_class(start.config, settings.packed_encoder).packed
    return bool(stored.setdefault("runs_packed", can_pack and (not resumes or packed_in_first_release(start.config))))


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


def check_default_head(settings: HeadSettings, start: ModelFolder) -> None:
    answers = any(name.endswith("ForQuestionAnswering") for name in start.config.architectures or ())
    earlier = start.spec.head.head if start.spec else "span" if answers else settings.head
    if set(earlier.split("+")) - {"span", *settings.head.split("+")}:  # every head keeps the span layer
        raise UserError(
            f"The starting model has the {earlier} head, whose weights the default, {settings.head}, would drop. "
            f"Pass --head {earlier} to keep it, or --head {settings.head} to drop it."
        )
    if earlier != settings.head:
        log.warning(
            "The starting model has the %s head, and this run trains the default, %s. To keep it, pass --head %s.",
            *(earlier, settings.head, earlier),
        )
