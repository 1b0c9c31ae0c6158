"""The settings of the heads and techniques that ship.

Each method declares its settings in its own file, which imports torch. `--help`, the scorers and the ONNX reader must
do without that, so they read the catalogue `shipped.json`, which `scripts/write_settings.py` writes from those files.
"""

import json
from dataclasses import Field, make_dataclass
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from mrc_ds.settings.schema import Group, setting
from mrc_ds.system.values import options_of

CATALOGUE = Path(__file__).with_name("shipped.json")
_TYPES: dict[str, Any] = {"switch": bool, "integer": int, "number": float, "text": str, "list": tuple[str, ...]}


def entry_of(group: type[Group]) -> dict[str, Any]:
    """A group, as the catalogue holds it."""

    def described(item: Field[Any]) -> dict[str, Any]:
        kind, *others = options_of(item.type)
        name = get_args(kind) if get_origin(kind) is Literal else {own: key for key, own in _TYPES.items()}[kind]
        return {"type": name, "optional": NoneType in others, "default": item.default, **item.metadata}

    return {"title": group.__doc__, "settings": {name: described(item) for name, item in group.declared().items()}}


def _group_of(entry: dict[str, Any]) -> type[Group]:
    fields = []
    for name, traits in entry["settings"].items():
        stored, default = traits.pop("type"), traits.pop("default")
        kind = Literal[tuple(stored)] if isinstance(stored, list) else _TYPES[stored]
        default = tuple(default) if isinstance(default, list) else default
        fields.append((name, kind | None if traits.pop("optional") else kind, setting(default, **traits)))
    title = {"__doc__": entry["title"]}
    return make_dataclass("ShippedSettings", fields, bases=(Group,), namespace=title, frozen=True, kw_only=True)


_stored = json.loads(CATALOGUE.read_bytes())
HEAD_GROUPS, TECHNIQUE_GROUPS = ([_group_of(entry) for entry in _stored[kind]] for kind in ("heads", "techniques"))
HEAD_FIELDS, TECHNIQUE_FIELDS = (
    {name: item for group in groups for name, item in group.declared().items()}
    for groups in (HEAD_GROUPS, TECHNIQUE_GROUPS)
)
