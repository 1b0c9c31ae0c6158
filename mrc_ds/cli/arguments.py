"""The command line as text. Names are checked first, and each value is converted by its declared type."""

import inspect
import os
from collections.abc import Callable, Container
from typing import Any

from mrc_ds.settings.flags import FIELDS, SWITCHES, check_names, names_users_code
from mrc_ds.settings.schema import Group
from mrc_ds.system.errors import UserError, suggest
from mrc_ds.system.values import convert, options_of

_BOOLEAN_WORDS = ("true", "false", "yes", "no", "1", "0", "on", "off", "none")
_FREE_TEXT = ("question", "context", "sbatch")  # whose values may look like flags
NO_VALUE = "\0"  # no shell can pass this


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
            value = rest.pop() if rest and (key in _FREE_TEXT or not rest[-1].startswith("--")) else NO_VALUE
        flags[stage + dot + key] = value
    return positional, flags


def bind(
    command: Callable[..., Any], words: list[str], groups: tuple[type[Group], ...]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments for a command. Its `**flags` take, as text, the settings in `groups`."""
    parameters = inspect.signature(command).parameters
    named = {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    settings = {name: item.type for group in groups for name, item in group.declared().items()}
    types = settings | {name: parameter.annotation for name, parameter in named.items()}
    positional, flags = split(words, SWITCHES | {name for name, kind in types.items() if bool in options_of(kind)})
    others = [name for name in flags if name not in named]
    if set(settings) != set(FIELDS):
        if unknown := [name for name in others if name not in settings]:
            near = {name: suggest(name, [*named, *settings], "--") for name in unknown}
            raise UserError("\n".join(f"`mrc-ds {command.__name__}` has no flag --{n}.{near[n]}" for n in unknown))
    elif names_users_code(flags) or "config" in flags or any(map(os.path.exists, positional)):
        # A user's head or technique, which a file may name, has flags of its own. The command checks them.
        flags |= {name: "true" for name in others if flags[name] == NO_VALUE and _key(name) not in FIELDS}
    else:  # a chain also takes --STAGE.KEY
        check_names(others if command.__name__ == "train" else map(_key, others), also_near=named)
    for name, value in flags.items():
        if value == NO_VALUE:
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


def _key(flag: str) -> str:
    return flag.rpartition(".")[2]
