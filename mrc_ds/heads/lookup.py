"""From the text of --head to one class: shipped heads, users' heads, and any of them joined by +."""

from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from mrc_ds.heads.contract import Head
from mrc_ds.heads.span import SpanHead
from mrc_ds.settings.flags import check_names
from mrc_ds.settings.head import AUTO, SHIPPED_HEADS, USUAL_HEAD, HeadSettings, is_users_head
from mrc_ds.settings.schema import checked_value
from mrc_ds.settings.shipped import HEAD_FIELDS
from mrc_ds.system.code import import_class
from mrc_ds.system.errors import UserError

S = TypeVar("S", bound=HeadSettings)


def head_class(name: str) -> type[Head]:
    """Joined heads become one class that inherits from them all. They share the span layer, and refine in order."""
    heads = [_import(part) for part in (USUAL_HEAD if name == AUTO else name).split("+")]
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
    return replace(settings, head=USUAL_HEAD if settings.head == AUTO else settings.head, head_options=options)


def _import(path: str) -> type[Head]:
    path = path if is_users_head(path) else f"mrc_ds.heads.{path}:{SHIPPED_HEADS[path]}"
    head, name = import_class(path, "head"), path.partition(":")[2]
    if not (isinstance(head, type) and issubclass(head, nn.Module) and head is not nn.Module):
        raise UserError(f"The head {path} is not a subclass of torch.nn.Module.")
    return head if issubclass(head, Head) else type(name, (head, Head), {"fuses_weights": False})
