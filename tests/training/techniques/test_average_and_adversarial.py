"""`--ema_decay` and `--adversarial_epsilon`, and techniques that own a pass or learn without labels."""

import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mrc_ds import Reader, Settings, UserError, fit
from mrc_ds.training.evaluation import Evaluator
from mrc_ds.training.objective import Objective
from mrc_ds.training.techniques.adversarial import Adversarial
from mrc_ds.training.techniques.average import WeightAverage
from mrc_ds.training.techniques.lora import LoRA
from tests.support.files import SAMPLE, logged, quick_settings, weights_bytes
from tests.support.launching import assert_finished, job, run_jobs
from tests.support.models import random_window

CONSTANT = {"lr_scheduler_type": "constant"}  # so that a shorter run is the start of a longer one


def saved(run):
    return load_file(run / "model/model.safetensors")


def test_the_average_is_saved_and_validated_and_leaves_the_training_alone(tiny, trained, tmp_path, monkeypatch):
    seen, score = [], Evaluator._score

    def watched(self, *arguments, **options):
        seen.append(self.engine.weights(as_read=True)["head.span.weight"].clone() if not options["final"] else None)
        return score(self, *arguments, **options)

    each = [saved(trained(max_steps=steps, **CONSTANT)) for steps in (1, 2, 3)]
    monkeypatch.setattr(Evaluator, "_score", watched)
    fit(Settings(**quick_settings(tiny, tmp_path, max_steps=3, ema_decay=0.5, eval_steps=2, **CONSTANT)))
    wanted = {name: (each[0][name] + 2 * each[1][name] + 4 * each[2][name]) / 7 for name in each[0]}
    torch.testing.assert_close(saved(tmp_path), wanted)
    torch.testing.assert_close(seen[0], (each[0]["head.span.weight"] + 2 * each[1]["head.span.weight"]) / 3)
    assert logged(tmp_path) == logged(trained(max_steps=3, **CONSTANT))


def test_each_window_is_pushed_by_epsilon_in_the_direction_that_raises_its_loss(trained):
    model = Reader.from_pretrained(trained() / "model").model.requires_grad_(False)
    windows = [random_window(np.random.default_rng(seed), length) for seed, length in enumerate((12, 20, 16))]
    objective = Objective(model, [Adversarial(Settings(adversarial_epsilon=0.01))])
    passes = objective.passes(objective.pack(windows))
    first = next(passes)
    (1000 * objective.losses(first)["loss"]).backward()  # as under a loss scale
    (second,) = passes

    for push, gradient in zip(*(rows.split([12, 20, 16]) for rows in (second.push, first.push.grad)), strict=True):
        torch.testing.assert_close(push, 0.01 * gradient / gradient.norm())
    losses = [objective.losses(first._replace(push=sign * second.push))["loss"] for sign in (-1, 0, 1)]
    assert losses[0] < losses[1] < losses[2]


def test_a_push_of_next_to_nothing_trains_as_none_does(trained):
    plain, faint, strong = (
        trained(max_steps=3, dropout=0, **own)
        for own in ({}, {"adversarial_epsilon": 1e-9}, {"adversarial_epsilon": 0.5})
    )
    for key in ("loss", "grad_norm"):
        assert logged(faint, key) == pytest.approx(logged(plain, key), rel=1e-4)
    assert logged(strong)[0] > logged(plain)[0] + 1e-3


def test_both_resume_to_the_bit_under_zero_and_train_as_on_one_rank(tiny, trained, tmp_path):
    own = {"ema_decay": 0.5, "adversarial_epsilon": 0.5, "dropout": 0, "max_steps": 4, "eval_steps": 1}

    def settings(name, zero):
        machine = {"deepspeed": zero, "save_steps": 2, "per_device_train_batch_size": 2}
        return quick_settings(tiny, tmp_path / f"{name}-{zero}", **machine, **own)

    jobs = {}
    for zero in ("zero2", "zero3"):
        jobs[f"whole-{zero}"] = job(settings("whole", zero))
        jobs[f"killed-{zero}"] = job(settings("broken", zero), signal_in_step=(4, signal.SIGKILL))
        jobs[f"resumed-{zero}"] = job(settings("broken", zero))
    outcomes, alone = run_jobs(tmp_path, jobs), trained(**own)

    for zero in ("zero2", "zero3"):
        whole = tmp_path / f"whole-{zero}"
        assert_finished(outcomes[f"whole-{zero}"])
        assert "Resuming after step 2 of 4" in outcomes[f"resumed-{zero}"].log
        assert weights_bytes(tmp_path / f"broken-{zero}") == weights_bytes(whole)
        assert logged(whole) == pytest.approx(logged(alone), abs=1e-3)
        torch.testing.assert_close(
            saved(whole)["head.span.weight"], saved(alone)["head.span.weight"], atol=1e-4, rtol=0
        )
        assert (whole / "evaluations.jsonl").read_text() == (alone / "evaluations.jsonl").read_text()


def test_a_technique_must_make_the_passes_that_it_declares(tiny, tmp_path):
    with pytest.raises(UserError, match=r"Miscounting\.passes must yield 2"):
        fit(Settings(**quick_settings(tiny, tmp_path, techniques="tests.support.techniques:Miscounting")))


def test_a_users_technique_learns_without_labels_and_no_label_is_made_up(tiny, tmp_path):
    data = {"train_file": None, "unlabelled_file": SAMPLE / "train.zh.json", "max_steps": 3}
    fit(Settings(**quick_settings(tiny, tmp_path, techniques="tests.support.techniques:LeastEntropy", **data)))
    assert logged(tmp_path, "loss_span") == logged(tmp_path, "loss_sentence") == [0, 0, 0]
    assert logged(tmp_path) == logged(tmp_path, "loss_entropy")
    assert min(logged(tmp_path, "grad_norm")) > 0


@pytest.mark.parametrize(
    ("technique", "message"),
    [
        (LoRA, "LoRA needs --lora_rank, such as 16."),
        (WeightAverage, "WeightAverage needs --ema_decay, such as 0.999."),
        (Adversarial, "Adversarial needs --adversarial_epsilon, such as 0.5."),
    ],
)
def test_a_technique_that_is_named_without_its_setting_is_refused(technique, message):
    with pytest.raises(UserError, match=message):
        technique(Settings())
