"""The choice of a head, and the settings that heads declare in their own files."""

import ast
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mrc_ds.settings.schema import Group, checked_value, setting
from mrc_ds.system.errors import UserError, suggest

# Each is the file of that name in `heads/`, with its class.
SHIPPED_HEADS = {"span": "SpanHead", "esp": "ESPHead", "xlrc": "XLRCHead"}


def _groups_in(file: Path) -> list[type[Group]]:
    """Runs only the file's `class …(Group)` statements. Importing it would make `--help` wait for torch."""
    module = ast.parse(file.read_bytes())
    classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
    classes = [node for node in classes if [ast.unparse(base) for base in node.bases] == ["Group"]]
    names: dict[str, Any] = {"dataclass": dataclass, "Group": Group, "setting": setting, "Literal": Literal}
    exec(compile(ast.Module(list(classes), []), file, "exec"), names)
    return [names[node.name] for node in classes]


HEAD_GROUPS = [group for name in SHIPPED_HEADS for group in _groups_in(Path(__file__).parents[1] / f"heads/{name}.py")]
HEAD_FIELDS = {name: item for group in HEAD_GROUPS for name, item in group.declared().items()}


def is_users_head(head: object) -> bool:
    """Its settings are known only once its code has been imported."""
    return ":" in str(head)


class _GatheringOptions(type):
    """Lets `Settings(name=value)` take a head's settings like any other. They go to `head_options`."""

    def __call__(cls: Any, **values: Any) -> Any:
        own = {item.name for item in fields(cls)}
        options = values.pop("head_options", {}) | {name: values.pop(name) for name in list(values) if name not in own}
        return super().__call__(**values, head_options=options)


@dataclass(frozen=True, kw_only=True)
class HeadSettings(Group, metaclass=_GatheringOptions):
    """Head"""

    head: str = setting("esp", "span, esp, xlrc, or package.module:Class for your own. A + joins them, as in esp+xlrc.")
    head_options: dict[str, Any] = field(default_factory=dict)  # only those given, until `heads.complete` adds the rest

    def __post_init__(self) -> None:
        super().__post_init__()
        parts = self.head.split("+")
        if len(set(parts)) < len(parts) or not all(part in SHIPPED_HEADS or is_users_head(part) for part in parts):
            raise UserError(
                f"--head must be one of {', '.join(SHIPPED_HEADS)} or package.module:Class, "
                f"or several of them joined by +, not {self.head!r}."
            )
        for name, value in self.head_options.items() if not is_users_head(self.head) else ():
            if name not in HEAD_FIELDS:
                raise UserError(f"{name} is not a setting.{suggest(name, [*self.declared(), *HEAD_FIELDS])}")
            self.head_options[name] = checked_value(HEAD_FIELDS[name], value)

    def values(self) -> dict[str, Any]:
        return super().values() | self.head_options

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A head's setting, or `has_NAME`: whether that shipped head is among those chosen."""
            if name in vars(self).get("head_options", ()):
                return self.head_options[name]
            if name in HEAD_FIELDS:
                return HEAD_FIELDS[name].default
            if name in (f"has_{head}" for head in SHIPPED_HEADS):
                return name.removeprefix("has_") in self.head.split("+")
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
