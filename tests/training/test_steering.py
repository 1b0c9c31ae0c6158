"""Early stopping, the best model, test files, going on from a finished run, and answering from a checkpoint."""

import json
import shlex
import shutil
import signal
from unittest.mock import ANY

import pytest
import torch

from mrc_ds import Settings, fit
from mrc_ds.system.files import file_digest
from mrc_ds.training.checkpoints.store import Checkpoint
from mrc_ds.training.evaluation import Evaluator
from mrc_ds.training.zero.engine import Engine
from tests.support.files import (
    DEV_TRANSLATIONS,
    SAMPLE,
    XLRC,
    as_flags,
    logged,
    quick_settings,
    read_json,
    read_lines,
    weights_bytes,
)

TWO_SETS = {"validation_file": f"zh={SAMPLE}/dev.zh.json,ja={SAMPLE}/dev.ja.json"}


def test_early_stopping_follows_the_chosen_score_through_a_stop(tiny, tmp_path, cli, monkeypatch):
    exact_match = {2: 10, 4: 5, 6: 30, 8: 30, 10: 20, 12: 90}

    def scripted(self, chosen, step, final):  # F1, and the main set, keep rising
        found = score_one(self, chosen, step, final)
        return found | {"f1": step, "exact_match": exact_match[step] if chosen.name == "ja" else step}

    score_one, step = Evaluator._score_one, Engine.step
    monkeypatch.setattr(Evaluator, "_score_one", scripted)
    steering = {"eval_steps": 2, "early_stopping_patience": 2, "metric_for_best_model": "eval_ja_exact_match"}
    common = TWO_SETS | {"lr_scheduler_type": "constant", "max_eval_samples": 2}

    def train(name, *words, status=0, **changes):
        cli("train", *as_flags(quick_settings(tiny, tmp_path / name, **common, **changes)), *words, status=status)

    with monkeypatch.context() as patch:
        calls = iter(range(1, 100))
        patch.setattr(Engine, "step", lambda *a: (next(calls) == 9 and signal.raise_signal(signal.SIGUSR1)) or step(*a))
        train("best", "--load_best_model_at_end", **steering, max_steps=40, status=128 + signal.SIGUSR1)
    train("best", "--load_best_model_at_end", **steering, max_steps=40)
    train("last", **steering, max_steps=40)
    train("six", max_steps=6)
    for name in ("best", "last"):
        assert [row["step"] for row in read_lines(tmp_path / name / "evaluations.jsonl")] == [2, 4, 6, 8, 10]
        assert [read_json(tmp_path / name / "status.json")[key] for key in ("state", "step")] == ["finished", 10]
    assert weights_bytes(tmp_path / "best") == weights_bytes(tmp_path / "six") != weights_bytes(tmp_path / "last")
    assert read_json(tmp_path / "best/eval/ja/metrics.json")["best_checkpoint_chosen_on_this_set"]
    flags = as_flags(quick_settings(tiny, tmp_path / "x"))
    assert "must end in f1 or exact_match" in cli("train", *flags, "--metric_for_best_model=loss", status=2)
    assert "names the set de" in cli("train", *flags, "--metric_for_best_model=de_f1", status=2)


def test_several_test_files_are_scored_apart_and_epochs_are_a_schedule(tiny, tmp_path):
    tests = {"test_file": f"en={SAMPLE}/dev.en.json,ja={SAMPLE}/dev.ja.json", "max_train_samples": 4, "batch_size": 99}
    epochs = {"max_steps": None, "num_train_epochs": 5, "eval_epochs": 2, "save_epochs": 3, "keep_checkpoints": True}
    fit(Settings(**quick_settings(tiny, tmp_path, **tests, **epochs)))
    assert [read_json(tmp_path / f"eval/{name}/metrics.json")["metric"] for name in ("en", "ja")] == ["squad", "mlqa"]
    assert [row["step"] for row in read_lines(tmp_path / "evaluations.jsonl")] == [2, 4]
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"step-3", "step-5"}


def test_asking_a_finished_run_for_more_gives_a_command_that_works(trained, tiny, tmp_path, cli, caplog):
    run = shutil.copytree(trained(), tmp_path / "my run")
    message = cli("train", *as_flags(quick_settings(tiny, run, max_steps=8)), status=2)
    cli(*shlex.split(message.splitlines()[-1])[1:])
    assert logged(tmp_path / "my run-more", "step") == [1, 2]
    assert "kept: encoder, esp, span, spe; added: nothing" in caplog.text


def test_train_warns_of_a_pass_beyond_the_batch_and_of_a_head_that_nobody_chose(trained, tmp_path, cli, caplog):
    start = trained(head="span") / "model"
    cli("train", *as_flags(quick_settings(start, tmp_path / "a", max_steps=0, head="esp")))
    assert "only limits a pass" not in caplog.text
    cli("train", *as_flags(quick_settings(start, tmp_path / "b", max_steps=0, per_device_train_batch_size=32)))
    assert "only limits a pass" in caplog.text
    message = cli("train", "--do_train", "--sed=1", "--gradient_accumulation_steps=2", status=2)
    assert all(name in message for name in ("--do_train", "--sed", "--gradient_accumulation_steps", "mrc_ds.run_qa"))


@pytest.mark.parametrize("changes", [{"deepspeed": "zero0"}, {"precision": "bf16"}, XLRC | {"deepspeed": "zero3"}])
def test_a_checkpoint_answers_as_the_model_of_its_step(trained, tmp_path, cli, changes):
    run, words = trained(keep_checkpoints=True, **changes), [f"--translations={DEV_TRANSLATIONS}"] * ("head" in changes)
    for name, model in (("checkpoint", "checkpoints/step-6"), ("model", "model")):
        cli("predict", run / model, SAMPLE / "dev.zh.json", *words, "--output_dir", tmp_path / name)
    found, wanted = (
        [candidate for row in read_lines(tmp_path / name / "nbest.jsonl") for candidate in row["candidates"]]
        for name in ("checkpoint", "model")
    )
    # Only the finished model has had its confidence fitted.
    assert found == [own | {"confidence": ANY, "calibrated": False} for own in wanted]


def test_a_checkpoint_that_would_run_code_is_refused(trained, tmp_path, cli):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    path = shutil.copytree(trained(keep_checkpoints=True, deepspeed="zero0"), tmp_path / "run") / "checkpoints/step-6"
    checkpoint, (file,) = Checkpoint.read(path), path.glob("*.pt")
    torch.save({"module": Touches()}, file)
    asked = "ask", path, "--question=?", "--context=."
    assert "has changed since it was written" in cli(*asked, status=2)
    checkpoint.files[file.name] = file_digest(file)
    checkpoint.write()
    assert "--trust_remote_code" in cli(*asked, status=2)
    assert not (tmp_path / "touched").exists()
    assert json.loads(cli("ask", trained(keep_checkpoints=True) / "checkpoints/step-6", *asked[2:]))["text"] == "."


def test_a_test_set_that_was_trained_on_is_named(tiny, tmp_path, cli, caplog):
    cli("train", *as_flags(quick_settings(tiny, tmp_path, max_steps=1, test_file=SAMPLE / "train.zh.json")))
    assert "80 of the 80 questions of the set test are also in the training data" in caplog.text
