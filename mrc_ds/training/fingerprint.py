"""What must stay the same for a run to resume: its settings, and the content of its data and starting model."""

import json
from pathlib import Path
from typing import Any

from mrc_ds.data.reading.files import open_dataset
from mrc_ds.runs import migrations
from mrc_ds.settings.flags import is_free
from mrc_ds.settings.groups import DATA_FILES, Settings
from mrc_ds.settings.schema import map_paths
from mrc_ds.settings.shipped import TECHNIQUE_FIELDS
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import file_digest, value_digest
from mrc_ds.system.text import read_text, require_file
from mrc_ds.training.plan import reads_translations
from mrc_ds.training.techniques.lookup import technique_classes
from mrc_ds.training.zero.config import config_path

# A run has only the settings of the techniques that it takes. Any other shipped one is switched off by these.
_SWITCHED_OFF = {name: item.default for name, item in TECHNIQUE_FIELDS.items() if not item.default}


def content(path: str) -> str:
    """Stands for a file, so that it may move but not change."""
    require_file(Path(path))
    return f"content {file_digest(Path(path))[:16]}"


def _data_files(settings: Settings) -> dict[str, Any]:
    ignored = [] if reads_translations(settings) else [name for name in DATA_FILES if name.endswith("_translations")]
    return {name: {} if name in ignored else map_paths(getattr(settings, name), content) for name in DATA_FILES}


def require_same_files(settings: Settings, stored: dict[str, Any]) -> None:
    """After the files have been read, so that the fingerprint is that of what the run trains on."""
    if changed := differences(stored, json.loads(json.dumps(_data_files(settings)))):
        raise UserError(f"A file changed while the run was starting. {changed[0]}. Run the same command again.")


def fingerprint(settings: Settings) -> dict[str, Any]:
    values = {name: value for name, value in (_SWITCHED_OFF | settings.values()).items() if not is_free(name)}
    values |= _data_files(settings)
    for technique in technique_classes(settings):
        values |= technique.fingerprint(settings)
    if settings.dataset_name:
        splits = open_dataset(settings.dataset_name, settings.dataset_config_name)
        values["dataset_name"] = f"content {value_digest({k: split._fingerprint for k, split in splits.items()})[:16]}"
    if settings.do_lower_case is None:
        del values["do_lower_case"]  # the tokenizer decides, and the trainer adds what it decided
    values["deepspeed"] = f"content {value_digest(json.loads(read_text(config_path(settings.deepspeed))))[:16]}"
    model = Path(settings.model_name_or_path)
    if weights := sorted([*model.glob("*.safetensors"), *model.glob("pytorch_model*.bin")]):
        values["model_name_or_path"] = f"weights {value_digest([file_digest(file) for file in weights])[:16]}"
    stored: dict[str, Any] = json.loads(json.dumps(values))
    return stored


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """One line for each. A setting that is newer than the stored run had its default."""
    before = json.loads(json.dumps(Settings().values() | _SWITCHED_OFF)) | migrations.comparable(before, now)
    changed = [name for name in now if before.get(name, now[name]) != now[name]]
    return [f"--{name}: was {before[name]}, is now {now[name]}" for name in changed]
