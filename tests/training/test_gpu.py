"""Whole runs that need a GPU. `make test-gpu` runs them, after the kernels' own checks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.files import ROOT, XLRC, as_flags, logged, quick_settings, read_json, shared
from tests.support.launching import free_ports

pytestmark = pytest.mark.gpu


def train(*flags):
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_gpus=1", f"--master_port={free_ports(1)[0]}"]
    done = subprocess.run([*launcher, "mrc_ds/train.py", *flags], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr


def test_esp_reaches_its_accuracy_on_cmrc(tmp_path):
    files = {
        "train_file": shared("data/cmrc2018/train.json.gz"),
        "validation_file": shared("data/cmrc2018/dev.json.gz"),
    }
    run = {"model_name_or_path": "google-bert/bert-base-chinese", "head": "esp", "output_dir": tmp_path}
    log = train(*as_flags(files | run), "--deepspeed", "ds_configs/zero2.json")
    assert "fp16" in log
    assert "Pooling: fused CUDA kernels" in log
    assert "Attention: fused" in log
    metrics = read_json(tmp_path / "metrics.json")
    assert metrics["exact_match"] >= 69.5
    assert metrics["f1"] >= 87.0


@pytest.mark.parametrize(
    "changes", [{}, {"torch_compile": True}, {"cuda_graphs": True}, {"deepspeed": "zero3"}, XLRC], ids=str
)
def test_fp16_on_the_gpu_follows_fp32(tiny, tmp_path, changes):
    plain = {name: value for name, value in changes.items() if name in XLRC}
    train(
        *as_flags(quick_settings(tiny, tmp_path / "exact", dropout=0, precision="fp32", packed_encoder=False, **plain))
    )
    assert " is off" not in train(*as_flags(quick_settings(tiny, tmp_path / "fast", dropout=0, **changes)))
    assert logged(tmp_path / "fast") == pytest.approx(logged(tmp_path / "exact"), abs=0.03)


def test_xlrc_with_two_sources_at_length_512_fits_in_11_gb(tmp_path):
    text = "这是一段很长的文章，" * 60
    rows = [{"id": n, "question": f"第{n}个问题？", "context": text, "answer": "文章"} for n in range(48)]
    for language in ("zh", "en", "ja"):
        (tmp_path / f"{language}.json").write_text(
            json.dumps([row | {"question": language + row["question"]} for row in rows])
        )
    settings = {
        "model_name_or_path": "google-bert/bert-base-multilingual-cased",
        "head": "xlrc",
        "train_file": tmp_path / "zh.json",
        "train_translations": f"en={tmp_path}/en.json,ja={tmp_path}/ja.json",
        "output_dir": tmp_path / "run",
    }
    train(
        *as_flags(settings),
        "--batch_size=12",
        "--max_steps=6",
        "--source_dropout=0",
        "--answer_windows_only",
        "--gradient_checkpointing",
    )
    assert logged(tmp_path / "run", "skipped_steps")[-1] < 6
    assert logged(tmp_path / "run", "memory_gib")[-1] * 2**30 < 11e9


def test_a_model_of_xlm_r_xl_shape_trains_on_one_card(tmp_path):
    if torch.cuda.get_device_properties(0).total_memory < 20 * 2**30:
        pytest.skip("needs a card of 24 GB, and about 100 GB of host memory")
    command = [sys.executable, "-m", "benchmarks", "large", "--output", tmp_path / "found.json"]
    subprocess.run(command, cwd=ROOT, check=True)
    found = read_json(tmp_path / "found.json")["large"]
    assert found["parameters"] > 3.4e9
    assert found["applied_steps"] > 0
