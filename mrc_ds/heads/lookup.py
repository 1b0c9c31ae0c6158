"""From the text of --head to one class: shipped heads, users' heads, and any of them joined by +."""

import importlib
import os
import sys
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from mrc_ds.heads.contract import Head
from mrc_ds.heads.span import SpanHead
from mrc_ds.settings.flags import check_names
from mrc_ds.settings.head import HEAD_FIELDS, SHIPPED_HEADS, HeadSettings, is_users_head
from mrc_ds.settings.schema import checked_value
from mrc_ds.system.errors import UserError

S = TypeVar("S", bound=HeadSettings)


def head_class(name: str) -> type[Head]:
    """Joined heads become one class that inherits from them all. They share the span layer, and refine in order."""
    heads = [_import(part) for part in name.split("+")]
    if len(heads) == 1:
        return heads[0]
    if not all(issubclass(head, SpanHead) for head in heads):
        raise UserError(f"--head {name}: only subclasses of SpanHead can be joined by +.")
    distinct = [head for head in heads if not any(other is not head and issubclass(other, head) for other in heads)]
    joined: dict[str, Any] = {
        "loss_terms": tuple(term for head in distinct for term in head.loss_terms),
        **{key: any(getattr(head, key) for head in heads) for key in ("reads_segments", "reads_translations")},
        **{key: all(getattr(head, key) for head in heads) for key in ("has_fixed_shapes", "fuses_weights")},
    }
    return type(name, tuple(reversed(dict.fromkeys(distinct))), joined)


def complete(settings: S) -> S:
    """With every head setting checked, and at its default if it was not given. The chosen head's own defaults win."""
    known = dict(HEAD_FIELDS)
    for ancestor in reversed(head_class(settings.head).__mro__):
        if "settings_group" in vars(ancestor):
            known |= vars(ancestor)["settings_group"].declared()
    given = settings.head_options
    check_names([name for name in given if name not in known], also_near=known)
    options = {name: checked_value(item, given.get(name, item.default)) for name, item in known.items()}
    return replace(settings, head_options=options)


def _import(path: str) -> type[Head]:
    """`package.module:Class` comes from an installed package, or else from the current folder."""
    module, _, name = (path if is_users_head(path) else f"mrc_ds.heads.{path}:{SHIPPED_HEADS[path]}").partition(":")
    if os.getcwd() not in sys.path and is_users_head(path) and _files_of(module, [os.getcwd()]):
        sys.path.append(os.getcwd())
    try:
        head = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"The head {path} cannot be imported: {error}.") from None
    if not (isinstance(head, type) and issubclass(head, nn.Module) and head is not nn.Module):
        raise UserError(f"The head {path} is not a subclass of torch.nn.Module.")
    return head if issubclass(head, Head) else type(name, (head, Head), {"fuses_weights": False})


def code_files(name: str) -> list[Path]:
    """The files that importing the users' heads in `name` would run first. Finding them runs none."""
    modules = [part.partition(":")[0] for part in name.split("+") if is_users_head(part)]
    return [file for module in modules for file in _files_of(module, [*sys.path, os.getcwd()])]


def _files_of(module: str, places: list[str]) -> list[Path]:
    """That of each package on the way to the module, and its own."""
    importlib.invalidate_caches()
    files = []
    for part in module.split("."):
        found = PathFinder.find_spec(part, places)
        if found is None:
            break
        files += [Path(found.origin)] if found.origin else []
        places = [folder for place in places if os.path.isdir(folder := os.path.join(place, part))]
    return files
