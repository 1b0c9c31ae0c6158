"""The choice of a head, with the settings that it declares for itself."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from mrc_ds.settings.schema import Group, checked_value, setting
from mrc_ds.settings.shipped import HEAD_FIELDS
from mrc_ds.system.errors import UserError, suggest

# Each is the file of that name in `heads/`, with its class.
SHIPPED_HEADS = {"span": "SpanHead", "esp": "ESPHead", "xlrc": "XLRCHead"}
AUTO, USUAL_HEAD = "auto", "esp"


def is_users_head(head: object) -> bool:
    """Its settings are known only once its code has been imported."""
    return ":" in str(head)


class _GatheringOptions(type):
    """Lets `Settings(name=value)` take the settings of a head or a technique like any other."""

    def __call__(cls: Any, **values: Any) -> Any:
        own = {item.name for item in fields(cls)}
        options = {home: dict(values.pop(home, {})) for home in own if home.endswith("_options")}
        for name in [name for name in values if name not in own]:
            options[cls.home_of(name, values)][name] = values.pop(name)
        return super().__call__(**values, **options)


@dataclass(frozen=True, kw_only=True)
class HeadSettings(Group, metaclass=_GatheringOptions):
    """Head"""

    head: str = setting(
        AUTO,
        "span, esp, xlrc, or package.module:Class for your own. A + joins them, as in esp+xlrc. "
        "auto keeps a trained reader's head, and gives any other model esp.",
    )
    head_options: dict[str, Any] = field(default_factory=dict)  # only those given, until `heads.complete` adds the rest

    def __post_init__(self) -> None:
        super().__post_init__()
        parts = [] if self.head == AUTO else self.head.split("+")
        if len(set(parts)) < len(parts) or not all(part in SHIPPED_HEADS or is_users_head(part) for part in parts):
            raise UserError(
                f"--head must be one of {', '.join(SHIPPED_HEADS)} or package.module:Class, "
                f"or several of them joined by +, not {self.head!r}."
            )
        for name, value in self.head_options.items() if not is_users_head(self.head) else ():
            if name not in HEAD_FIELDS:
                raise UserError(f"{name} is not a setting.{suggest(name, [*self.declared(), *HEAD_FIELDS])}")
            self.head_options[name] = checked_value(HEAD_FIELDS[name], value)

    @classmethod
    def home_of(cls, name: str, values: dict[str, Any]) -> str:
        """The field that gathers a setting which is no field itself, when these values are given."""
        return "head_options"

    def values(self) -> dict[str, Any]:
        return super().values() | self.head_options

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A head's setting."""
            if name in vars(self).get("head_options", ()):
                return self.head_options[name]
            if name in HEAD_FIELDS:
                return HEAD_FIELDS[name].default
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
