"""The list of commands, and the little that they share."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from mrc_ds.settings.flags import checked_layer
from mrc_ds.settings.schema import Group
from mrc_ds.system import memory, ranks
from mrc_ds.system.errors import UserError
from mrc_ds.system.logs import printable

if TYPE_CHECKING:
    from mrc_ds.answering.reader import Reader
    from mrc_ds.search.index import Index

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


def show(result: Any) -> None:
    if ranks.is_main():
        print(printable(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)), flush=True)


def take(flags: dict[str, str], group: type[G]) -> G:
    """Removes one group's settings from the flags."""
    values: dict[str, Any] = {name: flags.pop(name) for name in group.declared() if name in flags}
    return group(**values)


def open_reader(model: str, flags: dict[str, str], trust_remote_code: bool, **loading: Any) -> "Reader":
    settings = checked_layer(flags)
    from mrc_ds.answering.reader import Reader

    reader = Reader.from_pretrained(model, trust_remote_code=trust_remote_code, **loading, **settings)
    if reader.uses_torch:
        memory.reuse_freed_tensors()
    return reader


def open_index(folder: str | None, top_passages: int | None, trust_remote_code: bool) -> "Index | None":
    if top_passages is not None and (folder is None or top_passages < 1):
        raise UserError("--top_passages is the number of passages to read from an --index, and at least 1.")
    if folder is None:
        return None
    from mrc_ds.search.index import Index

    return Index(folder, trust_remote_code=trust_remote_code)
