"""From a run's settings to its techniques: the shipped ones that are switched on, then the user's."""

from dataclasses import replace
from typing import NamedTuple

from mrc_ds.settings.flags import check_names
from mrc_ds.settings.groups import Settings
from mrc_ds.settings.head import is_users_head
from mrc_ds.settings.schema import checked_value
from mrc_ds.settings.shipped import TECHNIQUE_FIELDS
from mrc_ds.system.code import import_class
from mrc_ds.system.errors import UserError
from mrc_ds.training.techniques.adversarial import Adversarial
from mrc_ds.training.techniques.average import WeightAverage
from mrc_ds.training.techniques.contract import Technique
from mrc_ds.training.techniques.distillation import Distillation
from mrc_ds.training.techniques.lora import LoRA
from mrc_ds.training.techniques.translations import TranslationLoss

SHIPPED_TECHNIQUES: tuple[type[Technique], ...] = (LoRA, TranslationLoss, Distillation, WeightAverage, Adversarial)


def technique_classes(settings: Settings) -> list[type[Technique]]:
    shipped = [technique for technique in SHIPPED_TECHNIQUES if technique.is_switched_on(settings)]
    return list(dict.fromkeys([*shipped, *map(_import, settings.techniques)]))


def techniques_for(settings: Settings) -> list[Technique]:
    return [technique(settings) for technique in technique_classes(settings)]


class NamedModel(NamedTuple):
    """One that a technique learns from, such as a teacher."""

    name: str
    setting: str
    technique: type[Technique]


def named_models(settings: Settings) -> list[NamedModel]:
    return [
        NamedModel(name, key, technique)
        for technique in technique_classes(settings)
        for key, item in technique.settings_group.declared().items()
        if item.metadata.get("models")
        for name in getattr(settings.part(technique.settings_group), key)
    ]


def _import(path: str) -> type[Technique]:
    found = import_class(path, "technique")
    if not (isinstance(found, type) and issubclass(found, Technique)):
        raise UserError(f"The technique {path} is not a subclass of {Technique.__module__}.Technique.")
    return found


def with_technique_settings(settings: Settings) -> Settings:
    """With each setting of the run's techniques checked, and at its default if it was not given.

    A name that no technique declares may still belong to a user's head, which checks it in turn.
    """
    if settings.unlabelled_file and not any(own.learns_without_labels for own in technique_classes(settings)):
        raise UserError("--unlabelled_file needs --teacher, or a technique of your own that learns without labels.")
    given = settings.technique_options
    known = {name: item for name, item in TECHNIQUE_FIELDS.items() if name in given}
    for technique in technique_classes(settings):
        known |= technique.settings_group.declared()
    if taken := [name for name in known if name in Settings.declared()]:
        raise UserError(f"A technique declares the setting {taken[0]}, which mrc-ds has already. Give it another name.")
    others = {name: value for name, value in given.items() if name not in known}
    if not is_users_head(settings.head):
        check_names(others, also_near=known)
    options = {name: checked_value(item, given.get(name, item.default)) for name, item in known.items()}
    return replace(settings, technique_options=options, head_options=settings.head_options | others)
