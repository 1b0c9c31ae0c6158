"""Users' techniques: the manual's example, and one that uses the other hooks."""

import json
import shutil
import signal
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file

from mrc_ds import Settings, fit
from mrc_ds.training.evaluation import Evaluator
from tests.support.files import (
    ROOT,
    SAMPLE,
    XLRC,
    as_flags,
    logged,
    quick_settings,
    read_json,
    read_lines,
    weights_bytes,
)
from tests.support.launching import assert_finished, job, run_jobs, train_on_card

AVERAGE, ADAPTERS = "my_technique:MovingAverage", "tests.support.techniques:Adapters"


@pytest.fixture(autouse=True)
def _in_the_users_folder(tmp_path, monkeypatch):
    example = (ROOT / "docs/own-technique.md").read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "my_technique.py").write_text(example)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def saved(run):
    return load_file(run / "model/model.safetensors")


def test_techniques_survive_a_kill_under_zero_1_and_3(tiny, tmp_path, monkeypatch):
    def settings(name, zero):
        own = {"techniques": f"{AVERAGE},{ADAPTERS}", "average_every": 1, "average_decay": 0.5, "dropout": 0}
        return quick_settings(tiny, tmp_path / f"{name}-{zero}", deepspeed=zero, max_steps=4, save_steps=2, **own)

    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{tmp_path}")
    jobs = {}
    for zero in ("zero1", "zero3"):
        jobs[f"whole-{zero}"] = job(settings("whole", zero))
        jobs[f"killed-{zero}"] = job(settings("broken", zero), signal_in_step=(4, signal.SIGKILL))
        jobs[f"resumed-{zero}"] = job(settings("broken", zero))
    outcomes = run_jobs(tmp_path, jobs)

    for zero in ("zero1", "zero3"):
        assert outcomes[f"killed-{zero}"].statuses == [-signal.SIGKILL] * 2
        assert_finished(outcomes[f"whole-{zero}"])
        assert_finished(outcomes[f"resumed-{zero}"])
        assert "Resuming after step 2 of 4" in outcomes[f"resumed-{zero}"].log
        assert weights_bytes(tmp_path / f"broken-{zero}") == weights_bytes(tmp_path / f"whole-{zero}")
    for key in ("loss", "loss_length"):
        assert logged(tmp_path / "whole-zero3", key) == pytest.approx(logged(tmp_path / "whole-zero1", key), abs=1e-4)


def test_the_manuals_example_saves_the_average_and_scores_what_it_saved(tiny, trained, tmp_path, cli):
    constant = {"lr_scheduler_type": "constant"}  # so that a shorter run is the start of a longer one
    flags = as_flags(quick_settings(tiny, "run", techniques=AVERAGE, average_every=2, max_steps=4, **constant))
    assert "Did you mean --average_decay?" in cli("train", *flags, "--avrage_decay", 0.75, status=2)
    assert "--average_decay must be below 1" in cli("train", *flags, "--average_decay", 1, status=2)
    metrics = json.loads(cli("train", *flags, "--average_decay", 0.75, "--keep_checkpoints"))

    second, fourth = (saved(trained(max_steps=steps, **constant)) for steps in (2, 4))
    torch.testing.assert_close(
        saved(tmp_path / "run"), {name: 0.75 * second[name] + 0.25 * fourth[name] for name in second}
    )
    assert "average" not in (tmp_path / "run/model/config.json").read_text()
    assert json.loads(cli("train", "--config", "run/run.yaml")) == metrics
    assert "--average_decay: was 0.75, is now 0.5" in cli("train", *flags, "--average_decay", 0.5, status=2)
    best = [row["candidates"][0]["score"] for row in read_lines("run/nbest.jsonl")]
    for name, model in (("a", "run/model"), ("b", "run/checkpoints/step-4")):
        cli("predict", model, SAMPLE / "dev.zh.json", "--output_dir", name)
        assert [row["candidates"][0]["score"] for row in read_lines(f"{name}/nbest.jsonl")] == pytest.approx(
            best, abs=1e-4
        )


def test_frozen_weights_stay_and_added_ones_train_and_are_merged(tiny, trained, tmp_path, monkeypatch, cli):
    own = {"techniques": ADAPTERS, "dropout": 0, "max_steps": 4, "load_best_model_at_end": True, "max_segments": 8}
    run = trained(**own, keep_checkpoints=True)
    start, end = load_file(tiny / "model.safetensors"), saved(run)
    assert end.keys() == saved(trained()).keys()
    changed = {name for name in start.keys() & end.keys() if not torch.equal(start[name], end[name])}
    assert changed == {f"encoder.layer.{number}.intermediate.dense.weight" for number in (0, 1)}
    assert logged(run, "loss_length")[-1] < logged(run, "loss_length")[0]
    (before_merging,) = read_lines(run / "evaluations.jsonl")
    assert before_merging["sets"]["validation"]["f1"] == pytest.approx(read_json(run / "metrics.json")["f1"])
    cli("predict", run / "checkpoints/step-4", SAMPLE / "dev.zh.json", "--output_dir", "answers")
    assert read_json("answers/predictions.json") == read_json(run / "predictions.json")

    outcome = train_on_card(quick_settings(tiny, tmp_path / "graphs", **own, cuda_graphs=True))
    assert outcome.counts[0]["replays"] >= 4
    for key in ("loss", "loss_length", "grad_norm"):
        assert logged(tmp_path / "graphs", key) == pytest.approx(logged(run, key), rel=2e-4)


def test_graphs_are_off_unless_a_technique_allows_them(tiny, tmp_path):
    plain = {"techniques": "mrc_ds.training.techniques.contract:Technique", "max_steps": 1, "validation_file": None}
    outcome = train_on_card(quick_settings(tiny, tmp_path, **plain, cuda_graphs=True))
    assert "--cuda_graphs is off, as a graph cannot replay Technique" in outcome.log
    assert not outcome.counts[0]["replays"]


def test_a_copy_of_a_shipped_technique_trains_to_the_same_bits(tiny, trained, tmp_path, cli):
    shutil.copy(ROOT / "mrc_ds/training/techniques/translations.py", "my_translations.py")
    changes = XLRC | {"head": "span", "max_steps": 3}
    cli("train", *as_flags(quick_settings(tiny, "run", techniques="my_translations:TranslationLoss", **changes)))
    shipped = trained(xlrc_carry=True, **changes)
    assert min(logged("run", "loss_translation")) > 0
    assert logged("run") == logged(shipped)
    assert weights_bytes("run") == weights_bytes(shipped)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere:Class", "cannot be imported"),
        ("pathlib", "as package.module:Class"),
        ("pathlib:Path", "is not a subclass of"),
    ],
)
def test_what_is_no_technique_is_refused_before_any_work(tiny, tmp_path, cli, name, message):
    assert message in cli("train", *as_flags(quick_settings(tiny, "run", techniques=name)), status=2)
    assert not (tmp_path / "run").exists()


def test_a_technique_may_not_replace_a_weight_that_the_saved_model_needs(tiny, tmp_path, cli):
    flags = as_flags(quick_settings(tiny, "run", techniques="tests.support.techniques:NewSpanLayer"))
    assert "replaced or removed head.span.bias" in cli("train", *flags, status=2)


def test_the_best_model_has_the_state_that_its_technique_had_then(tiny, trained, tmp_path, monkeypatch):
    scores = iter([2.0, 1.0])
    monkeypatch.setattr(Evaluator, "validate", lambda *_: next(scores))
    constant = {"lr_scheduler_type": "constant"}
    own = {"techniques": AVERAGE, "average_every": 3, "eval_steps": 2, "load_best_model_at_end": True}
    fit(Settings(**quick_settings(tiny, tmp_path / "run", max_steps=4, **own, **constant)))
    assert weights_bytes(tmp_path / "run") == weights_bytes(trained(max_steps=2, **constant))


def test_a_runs_own_settings_cannot_vouch_for_code_in_its_folder(trained, tmp_path, cli):
    run = shutil.copytree(trained(keep_checkpoints=True), tmp_path / "stranger")
    (run / "payload.py").write_text("open('ran', 'w')")
    stored = yaml.safe_load((run / "run.yaml").read_text()) | {"trust_remote_code": True}
    for name, message in (("stranger.payload:X", "came with it"), ("stranger.payload", "package.module:Class")):
        (run / "run.yaml").write_text(yaml.safe_dump(stored | {"techniques": [name]}, sort_keys=False))
        for command in (
            ["train", "--config", run / "run.yaml"],
            ["ask", run / "checkpoints/step-6", "--question=a", "--context=b"],
        ):
            assert message in cli(*command, status=2)
    assert not (tmp_path / "ran").exists()
