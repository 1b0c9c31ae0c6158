"""The command line as text. Names are checked first, and each value is converted by its declared type."""

import inspect
from collections.abc import Callable, Container
from dataclasses import fields
from typing import Any

from mrc_ds.settings.flags import FIELDS, SWITCHES, check_name
from mrc_ds.settings.groups import Group
from mrc_ds.system.errors import UserError, suggest
from mrc_ds.system.values import convert, options_of

_BOOLEAN_WORDS = ("true", "false", "yes", "no", "1", "0", "on", "off", "none")
_FREE_TEXT = ("question", "context", "sbatch")  # whose values may look like flags
_NO_VALUE = "\0"  # no shell can pass this


def split(words: list[str], switches: Container[str]) -> tuple[list[str], dict[str, str]]:
    """Positional words and flags. A switch needs no value; any other flag takes the next word."""
    positional, flags, rest = [], {}, list(reversed(words))
    while rest:
        word = rest.pop()
        if not word.startswith("--"):
            positional.append(word)
            continue
        written, equals, value = word[2:].partition("=")
        stage, dot, key = written.rpartition(".")
        key = key.replace("-", "_")
        if not equals and key in switches:
            value = rest.pop() if rest and rest[-1].lower() in _BOOLEAN_WORDS else "true"
        elif not equals:
            value = rest.pop() if rest and (key in _FREE_TEXT or not rest[-1].startswith("--")) else _NO_VALUE
        flags[stage + dot + key] = value
    return positional, flags


def bind(
    command: Callable[..., Any], words: list[str], groups: tuple[type[Group], ...]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments for a command. Its `**flags` take, as text, the settings in `groups`."""
    parameters = inspect.signature(command).parameters
    named = {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    settings = [item.name for group in groups for item in fields(group)]
    positional, flags = split(words, SWITCHES | {n for n, p in named.items() if bool in options_of(p.annotation)})
    for name, value in flags.items():
        if name not in named:
            _check_setting(name, settings, list(named), command.__name__)
        if value == _NO_VALUE:
            raise UserError(f"--{name} needs a value.")

    values: list[Any] = []
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            values, positional = values + positional, []
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (name in flags or positional):
            values.append(
                convert(flags.pop(name) if name in flags else positional.pop(0), parameter.annotation, name.upper())
            )
        elif name in flags and name in named:
            flags[name] = convert(flags[name], parameter.annotation, f"--{name}")
        elif name in named and parameter.default is parameter.empty:
            shown = f"--{name}" if parameter.kind is parameter.KEYWORD_ONLY else name.upper()
            raise UserError(f"`mrc-ds {command.__name__}` needs {shown}. See `mrc-ds {command.__name__} --help`.")
    if positional:
        raise UserError(f"`mrc-ds {command.__name__}` does not expect {positional[0]!r}. A flag starts with --.")
    return values, flags


def _check_setting(name: str, settings: list[str], own: list[str], command: str) -> None:
    if set(settings) == set(FIELDS):  # a command that trains; a chain also takes --STAGE.KEY
        check_name(name if command == "train" else name.rpartition(".")[2], also_near=own)
    elif name not in settings:
        raise UserError(f"`mrc-ds {command}` has no flag --{name}.{suggest(name, [*own, *settings], '--')}")
