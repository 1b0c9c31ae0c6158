"""How a setting is declared: with its type, default and help line, in a group that checks it."""

import operator
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from typing import Any, TypeVar

from mrc_ds.system.errors import UserError
from mrc_ds.system.values import convert, expand

G = TypeVar("G", bound="Group")
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def setting(default: Any, help: str, **traits: Any) -> Any:
    """A field of a group. Its traits may be:

    - the bounds `at_least`, `above`, `at_most` and `below`;
    - `path`: variables in it are expanded;
    - `models`: it lists models that the run learns from, which in a chain may be earlier stages;
    - `free`: it may change when a run resumes;
    - `needs`: the setting without which it would do nothing, and so is refused.
    """
    metadata = {"help": help, **traits}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def map_paths(value: Any, change: Callable[[str], Any]) -> Any:
    """Applies `change` to each path of a setting that holds none, one, a list or a mapping of them."""
    if isinstance(value, dict):
        return {name: change(path) for name, path in value.items()}
    if isinstance(value, tuple):
        return tuple(map(change, value))
    return value and change(value)


def checked_value(item: Field[Any], value: Any) -> Any:
    value = convert(value, item.type, f"--{item.name}")
    if item.metadata.get("path"):
        value = map_paths(value, expand)
    for bound, holds in _BOUNDS.items():
        if value is not None and bound in item.metadata and not holds(value, item.metadata[bound]):
            raise UserError(f"--{item.name} must be {bound.replace('_', ' ')} {item.metadata[bound]}, not {value}.")
    return value


@dataclass(frozen=True, kw_only=True)
class Group:
    """Converts and checks its fields, so text from a command line and values from Python are both welcome."""

    def __post_init__(self) -> None:
        for name, item in self.declared().items():
            object.__setattr__(self, name, checked_value(item, getattr(self, name)))

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        return {item.name: item for item in fields(cls) if "help" in item.metadata}

    def values(self) -> dict[str, Any]:
        """By the names of the flags."""
        return {name: getattr(self, name) for name in self.declared()}

    def part(self, group: type[G]) -> G:
        known = self.values() | vars(self)
        return group(**{item.name: known[item.name] for item in fields(group) if item.name in known})
