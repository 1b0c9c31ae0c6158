"""What a large model needs around LoRA: its precision, its recipes, and the checks that `mrc-ds prove` has for it."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModel

from mrc_ds import Settings, fit
from mrc_ds.chain.recipe import load_recipe
from mrc_ds.proving import memory_limits
from mrc_ds.proving.workloads import SHAPES, Options
from mrc_ds.runs.folder import RunFolder, Status
from mrc_ds.training import plan, trainer
from mrc_ds.training.speedups import bench
from mrc_ds.training.speedups.trial import Trial
from mrc_ds.training.zero.engine import Engine
from tests.support.decoders import tiny_decoder
from tests.support.files import SAMPLE, as_flags, quick_settings, read_json


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_decoder(tmp_path_factory.mktemp("qwen"), "qwen2", dtype="bfloat16", num_hidden_layers=4)


def test_a_model_made_in_bf16_trains_so_where_the_card_has_it(qwen, tiny, tmp_path, monkeypatch, caplog):
    def settings(model=qwen, folder="new", **changes):
        return Settings(**quick_settings(model, tmp_path / folder, max_steps=1, validation_file=None, **changes))

    def chosen(*given, **changes):
        resolved = plan.resolve(settings(*given, **changes))
        return "bf16" if plan.prefers_bf16(resolved) else resolved.precision

    assert chosen() == "fp32"
    monkeypatch.setattr(plan, "_is_on_gpu", lambda: True)
    fit(settings(folder="run"))
    fit(settings(folder="run"))  # it finds the run finished, and none of its settings changed
    assert read_json(tmp_path / "run/status.json")["fingerprint"]["precision"] == "bf16"
    fit(settings(tiny, "bert", precision="bf16"))
    AutoConfig.for_model("bert", dtype="bfloat16").save_pretrained(tmp_path / "stored")
    AutoConfig.for_model("mt5", dtype="float32").save_pretrained(tmp_path / "mt5")
    assert chosen(tiny) == "fp16"
    assert {chosen(tmp_path / name) for name in ("bert/model", "stored", "mt5")} == {"bf16"}

    (tmp_path / "ds.json").write_text(json.dumps({"fp16": {"enabled": True}}))
    assert chosen(deepspeed=tmp_path / "ds.json") == "fp16"
    earlier = RunFolder(tmp_path / "earlier")
    earlier.write_status(Status("running", settings(precision="fp16").values()))
    assert chosen(folder="earlier") == "bf16"  # it has nothing to lose
    (earlier.checkpoints / "step-2").mkdir(parents=True)
    assert chosen(folder="earlier") == "fp16"
    monkeypatch.setattr(plan, "has_bf16", lambda device: False)
    assert chosen() == "fp16"
    assert "which this card lacks" in caplog.text


def test_no_step_of_a_lora_run_holds_the_base_in_fp32_or_in_the_optimizer(qwen, tmp_path, monkeypatch):
    built, build = [], trainer.build_model

    def watched(*given, **options):
        model, transfer = build(*given, **options)
        weights = [p for name, p in model.named_parameters() if name.startswith("encoder.") and "added" not in name]
        built.append({(weight.dtype, weight.requires_grad) for weight in weights})
        return model, transfer

    monkeypatch.setattr(trainer, "build_model", watched)
    fit(Settings(**quick_settings(qwen, tmp_path, lora_rank=2, max_steps=1, precision="bf16", max_eval_samples=2)))
    assert built == [{(torch.bfloat16, False)}] * 2  # to train, and to score the merged model


@pytest.mark.parametrize("limit", ["free_bytes", "_MOST_WEIGHTS"])
def test_a_trial_takes_only_the_first_layers_of_a_model_that_is_too_large(qwen, monkeypatch, limit):
    spec = plan.spec_for(Settings(), None)
    trial = Trial(qwen, False, spec, True, None, False, False, 1, torch.device("cpu"), [], 0, ())
    assert bench._folder(trial).config.num_hidden_layers == 4
    size = (qwen / "model.safetensors").stat().st_size  # in bf16
    monkeypatch.setattr(bench, limit, {"free_bytes": lambda device: 2 * size, "_MOST_WEIGHTS": size / 4}[limit])
    assert bench._folder(trial).config.num_hidden_layers == 3


@pytest.mark.parametrize("name", ["best_chinese", "lora_7b"])
def test_the_recipe_runs_with_a_tiny_model_of_its_family(name, qwen, tiny, tmp_path, cli, caplog):
    assert "cmrc" in cli("chain", name, "--dry_run", "--output_dir", tmp_path / "runs")
    model = qwen
    if name == "best_chinese":
        model, sizes = shutil.copytree(tiny, tmp_path / "ernie"), read_json(tiny / "config.json")
        del sizes["model_type"]
        AutoModel.from_config(AutoConfig.for_model("ernie", use_task_id=True, **sizes)).save_pretrained(model)
    data = {"train_file": SAMPLE / "train.zh.json", "validation_file": SAMPLE / "dev.zh.json", "max_eval_samples": 4}
    flags = as_flags({"model_name_or_path": model, "max_steps": 1, "batch_size": 5, **data})
    stages = load_recipe(name, str(tmp_path / "runs"), {}).stages
    assert cli("chain", name, "--output_dir", tmp_path / "runs", *flags).count("finished") == len(stages)
    assert "Encoder: packed" in caplog.text
    assert "Encoder: padded" not in caplog.text
    assert (stages[-1].run.path / "adapter").exists() == (name == "lora_7b")


def test_a_large_decoders_memory_is_measured_on_its_recipes_fullest_passes(tiny, tmp_path, monkeypatch):
    options, step, passes = Options(tiny, None, None, tmp_path, tmp_path), Engine.step, []
    monkeypatch.setattr(Engine, "step", lambda *given: passes.extend(given[1]) or step(*given))
    monkeypatch.setattr(memory_limits, "STEPS", 1)
    assert memory_limits.train_large_decoder(SHAPES["tiny-decoder"], options)["step"] == 1
    assert [batch.windows.rows for batch in passes] == [4 * 512] * 2
    assert all((tmp_path / "run" / name).exists() for name in ("adapter", "metrics.json"))
