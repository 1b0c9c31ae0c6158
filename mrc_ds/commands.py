"""The commands. Each imports what it needs when it runs, so `--help` and `evaluate` stay quick."""

import json
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from mrc_ds.config import GROUPS, AnswerSettings, Group, MetricSettings, OnBadRecord, Precision, WindowSettings
from mrc_ds.flags import checked_layer, settings_from
from mrc_ds.system import ranks, signals

C = TypeVar("C", bound=Callable[..., None])
G = TypeVar("G", bound=Group)

COMMANDS: dict[str, Callable[..., None]] = {}
SETTINGS_OF: dict[str, tuple[type[Group], ...]] = {}


def command(*groups: type[Group]) -> Callable[[C], C]:
    """Lists a function as a command, whose `**flags` are the settings of these groups."""

    def register(function: C) -> C:
        COMMANDS[function.__name__], SETTINGS_OF[function.__name__] = function, groups
        return function

    return register


def _show(result: Any) -> None:
    if ranks.is_main():
        print(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False), flush=True)


def _take(flags: dict[str, str], group: type[G]) -> G:
    """Removes one group's settings from the flags."""
    return group(**{item.name: flags.pop(item.name) for item in fields(group) if item.name in flags})


@command(*GROUPS)
def train(*, config: str | None = None, **flags: str) -> None:
    """Train a reader, or resume its run, and print its scores.

    Args:
        config: A YAML file of settings, which the flags override.
    """
    settings = settings_from(flags, config)
    settings.check_complete()
    with signals.deferred():
        from mrc_ds.training.fit import fit

        _show(fit(settings))
