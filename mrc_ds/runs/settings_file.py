"""A YAML file of settings: a user's, or the `run.yaml` that a run wrote."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mrc_ds.runs import migrations
from mrc_ds.settings.flags import checked_layer, names_users_code, without_idle
from mrc_ds.settings.groups import Settings
from mrc_ds.system.errors import check_format
from mrc_ds.system.values import convert, read_yaml

SETTINGS_FORMAT = 1


def is_runs_own(path: Path) -> bool:
    return "format_version" in read_yaml(path)


def read_settings_file(path: Path, users_code: bool = False) -> dict[str, Any]:
    values = read_yaml(path)
    if "format_version" not in values:
        return checked_layer(values, str(path), users_code)
    check_format(convert(values.pop("format_version"), int, f"{path}: format_version"), SETTINGS_FORMAT, path)
    values.pop("trust_remote_code", None)  # a run's folder may be a stranger's, and cannot vouch for itself
    return without_idle(checked_layer(migrations.settings_of_run(values), str(path), users_code))


def settings_from(flags: Mapping[str, Any], config: str | None = None) -> Settings:
    """Defaults, then the file, then the flags. A flag that turns something off drops the file's settings for it."""
    stored = read_settings_file(Path(config), names_users_code(flags)) if config else {}
    given = checked_layer(flags, users_code=names_users_code(stored))
    return Settings(**without_idle(stored | given, switches=given) | given)
