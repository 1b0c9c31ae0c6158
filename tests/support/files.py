import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / "mrc_ds/sample"
TRAIN_TRANSLATIONS = f"en={SAMPLE}/train.en.json,ja={SAMPLE}/train.ja.json"
DEV_TRANSLATIONS = f"en={SAMPLE}/dev.en.json,ja={SAMPLE}/dev.ja.json"
XLRC = {"head": "esp+xlrc", "train_translations": TRAIN_TRANSLATIONS, "validation_translations": DEV_TRANSLATIONS}


def shared(relative):
    """The public data is kept beside the checkout, not in it."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        lacking(f"../shared/{relative} is absent")
    return path


def lacking(reason):
    """A test that lacks what it needs skips, except in CI, where a skip would hide that it never runs."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def quick_settings(model, output, **changes):
    settings = {
        "model_name_or_path": str(model),
        "train_file": str(SAMPLE / "train.zh.json"),
        "validation_file": str(SAMPLE / "dev.zh.json"),
        "output_dir": str(output),
        "max_seq_length": 48,
        "doc_stride": 8,
        "batch_size": 7,
        "max_steps": 6,
        "learning_rate": 3e-3,
        "logging_steps": 1,
    }
    return {name: value for name, value in (settings | changes).items() if value is not None}


def as_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def logged(run, key="loss"):
    return [row[key] for row in read_lines(Path(run) / "log.jsonl")]


def weights_bytes(run):
    return (Path(run) / "model/model.safetensors").read_bytes()
