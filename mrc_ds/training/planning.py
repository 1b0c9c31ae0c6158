"""Resolves and checks a run's settings, before any work."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from mrc_ds.heads.combining import complete, head_class
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.flags import FORMERLY
from mrc_ds.settings.groups import DATA_FILES, AnswerSettings, Settings, WindowSettings
from mrc_ds.settings.head import HeadSettings
from mrc_ds.settings.schema import map_paths
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError

log = logging.getLogger(__name__)


def resolve(settings: Settings) -> Settings:
    """Fills in the defaults that depend on the machine or the head, and makes local paths absolute."""
    settings.check_complete()
    if status := RunFolder(Path(settings.output_dir)).read_status():  # a default that has changed since it began
        stored = {name: status.fingerprint.get(name, value) for name, value in FORMERLY.items()}
        settings = replace(settings, head_options=stored | settings.head_options)
    paths = {name: map_paths(getattr(settings, name), os.path.abspath) for name in (*DATA_FILES, "output_dir")}
    for name in ("model_name_or_path", "deepspeed", "dataset_name"):
        if os.path.exists(getattr(settings, name) or ""):
            paths[name] = os.path.abspath(getattr(settings, name))
    return replace(
        complete(settings),
        precision=settings.precision or ("fp16" if ranks.device().type == "cuda" else "fp32"),
        scoring=settings.scoring or head_class(settings.head).default_scoring,
        **paths,
    )


def reads_translations(settings: Settings) -> bool:
    return head_class(settings.head).reads_translations or settings.xlrc_carry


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


def warn_of_waste(settings: Settings) -> None:
    if ranks.size() > settings.batch_size:
        log.warning(
            "There are %d ranks but only %d windows in a batch, so some ranks idle. Raise --batch_size or use fewer.",
            *(ranks.size(), settings.batch_size),
        )
    if not reads_translations(settings) and (settings.train_translations or settings.validation_translations):
        log.warning("The %s head reads no translations, so they are ignored without --xlrc_carry.", settings.head)
    if (
        reads_translations(settings)
        and settings.train_translations
        and settings.validation_file
        and not settings.validation_translations
    ):
        log.warning("There are no --validation_translations, so the validation scores may be lower.")
