"""Kills, signals, full disks and damaged checkpoints, on two ranks with dropout on."""

from signal import SIGKILL, SIGTERM, SIGUSR1

import pytest

from tests.support.files import XLRC, logged, quick_settings, read_json, read_lines, weights_bytes
from tests.support.launching import assert_finished, job, run_jobs

STAGES = ("zero1", "zero2", "zero3")
# 11 steps make an epoch, so the run crosses into a second one.
RUN = XLRC | {"max_steps": 14, "save_steps": 3, "weight_decay": 0.1, "head_learning_rate": 1e-2, "max_seq_length": 64}
RUN |= {"batch_size": 7, "max_train_samples": 60, "source_dropout": 0.3, "seed": 1}
BEST = {"load_best_model_at_end": True, "eval_steps": 2, "save_steps": None, "save_total_limit": 1}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("resume"), {}

    def add(name, folder=None, ranks=2, before=(), settings=None, **faults):
        chosen = quick_settings(tiny, root / (folder or name), **RUN | (settings or {}))
        jobs[name] = job(chosen, ranks=ranks, before=before, **faults)

    for zero in STAGES:
        stage, still = {"deepspeed": zero}, {"deepspeed": zero, "dropout": 0}
        add(zero, settings=stage)
        add(f"{zero}_kill", f"{zero}_killed", settings=stage, signal_in_step=[5, SIGKILL])
        add(f"{zero}_kill_saving", f"{zero}_killed", settings=stage, kill_in_save=[3])
        add(f"{zero}_killed", settings=stage)
        add(f"{zero}_two", f"{zero}_moved", settings=still, signal_in_step=[4, SIGTERM])
        add(
            f"{zero}_one",
            f"{zero}_moved",
            1,
            settings=still | {"per_device_train_batch_size": 2},
            signal_in_step=[5, SIGTERM],
        )
        add(f"{zero}_moved", settings=still | {"gradient_checkpointing": True, "save_steps": 50, "eval_steps": 6})
    add("still", ranks=1, settings={"dropout": 0})

    add("term", "signalled", signal_in_step=[4, SIGTERM, 1])
    add("changed", "signalled", settings={"learning_rate": 1e-3, "max_train_samples": 50})
    add("usr1", "signalled", signal_in_step=[4, SIGUSR1, 0])
    add(
        "in_evaluation",
        "signalled",
        before=[("copy", root / "signalled", root / "damaged")],
        signal_in_evaluation=[SIGTERM],
    )
    add("signalled")
    add("again", "signalled")
    add("damaged", before=[("flip_a_byte", root / "damaged/checkpoints/step-8", "*optim_states.pt")])

    add("dead", "faults", signal_in_step=[5, SIGKILL, 1])
    add("silent", "faults", settings={"ddp_timeout": 8}, hang_in_step=[2, 1, 16])
    add("full", "faults", disk_fills_at_save=[2])
    add("faults")
    add("nccl", nccl_times_out_in_step=[2])
    add("uncompiled", settings={"deepspeed": "zero2", "dropout": 0, "torch_compile": True}, compiler_fails=[1])

    half = {"precision": "fp16", "xlrc_carry": True}
    add("half", settings=half, allow_fp16=[], poison=[2, 2])
    add("half_kill", "half_killed", settings=half, allow_fp16=[], poison=[2, 2], signal_in_step=[5, SIGKILL])
    add("half_killed", settings=half, allow_fp16=[])
    add("floor", settings={"precision": "fp16", "max_steps": 30}, allow_fp16=[], poison=[4, 99])
    add("diverged", settings={"max_steps": 60, "head": "span"}, poison=[4, 99])

    add("best", settings=BEST | {"keep_checkpoints": True})
    add("best_kill", "best_killed", settings=BEST, signal_in_step=[9, SIGKILL])
    add("best_killed", settings=BEST)
    add("minutes", settings={"save_steps": None, "save_minutes": 1e-6, "keep_checkpoints": True, "max_steps": 4})
    return root, run_jobs(root, jobs)


def assert_same_run(run, reference):
    assert weights_bytes(run) == weights_bytes(reference)
    assert logged(run, "step") == list(range(1, 15))
    assert logged(run) == logged(reference)


@pytest.mark.parametrize("zero", STAGES)
def test_a_killed_run_ends_with_the_same_bits(runs, zero):
    root, outcomes = runs
    assert outcomes[f"{zero}_kill"].statuses == outcomes[f"{zero}_kill_saving"].statuses == [-SIGKILL] * 2
    assert "Resuming after step 3" in outcomes[f"{zero}_kill_saving"].log
    assert "Resuming after step 9" in outcomes[f"{zero}_killed"].log  # the save of step 12 was cut short
    assert_finished(outcomes[f"{zero}_killed"])
    assert_same_run(root / f"{zero}_killed", root / zero)


@pytest.mark.parametrize("zero", STAGES)
def test_a_run_moves_from_two_ranks_to_one_and_back(runs, zero):
    root, outcomes = runs
    assert "from 2 ranks to 1" in outcomes[f"{zero}_one"].log
    assert "-laio" not in outcomes[f"{zero}_one"].log + outcomes[f"{zero}_one"].output
    assert "from 1 ranks to 2" in outcomes[f"{zero}_moved"].log
    assert_finished(outcomes[f"{zero}_moved"])
    assert logged(root / f"{zero}_moved") == pytest.approx(logged(root / "still"), abs=1e-4)
    assert logged(root / "still") != pytest.approx(logged(root / zero), abs=1e-4)  # so dropout is on in the others


def test_a_signal_to_one_rank_stops_both_with_a_checkpoint(runs):
    root, outcomes = runs
    for name, signum, step in (("term", SIGTERM, 4), ("usr1", SIGUSR1, 8), ("in_evaluation", SIGTERM, 14)):
        assert outcomes[name].statuses == [128 + signum] * 2, outcomes[name].log
        assert f"checkpoints/step-{step}." in outcomes[name].log
    assert "Resuming after step 14" in outcomes["signalled"].log
    assert_same_run(root / "signalled", root / "zero1")


def test_a_finished_run_says_so(runs):
    _, outcomes = runs
    assert "is finished" in outcomes["again"].log
    assert "Step" not in outcomes["again"].log
    assert outcomes["again"].output == outcomes["signalled"].output


def test_changed_settings_are_refused_with_the_difference(runs):
    outcome = runs[1]["changed"]
    assert outcome.statuses == [2, 2]
    assert outcome.log.count("--learning_rate: was 0.003, is now 0.001") == 1
    assert "--max_train_samples: was 60, is now 50" in outcome.log
    assert "Traceback" not in outcome.log


def test_a_damaged_checkpoint_is_passed_over(runs):
    root, outcomes = runs
    assert "step-8 is damaged" in outcomes["damaged"].log
    assert "Resuming after step 6" in outcomes["damaged"].log
    assert_same_run(root / "damaged", root / "zero1")


def test_dead_and_silent_ranks_and_a_full_disk_end_the_job_and_lose_nothing(runs):
    root, outcomes = runs
    assert outcomes["dead"].statuses == [1, -SIGKILL]
    assert "lost contact" in outcomes["dead"].log
    assert outcomes["silent"].statuses == [1, 1]
    assert "Timed out" in outcomes["silent"].log
    assert outcomes["full"].statuses == [1, 1]
    assert "step-9 could not be written" in outcomes["full"].log
    assert "Traceback" not in outcomes["dead"].log + outcomes["silent"].log + outcomes["full"].log
    assert "Resuming after step 6" in outcomes["faults"].log
    assert_same_run(root / "faults", root / "zero1")


def test_a_timeout_of_nccl_ends_the_job_with_advice(runs):
    root, outcomes = runs
    assert outcomes["nccl"].statuses == [1, 1]
    assert outcomes["nccl"].log.count("within --ddp_timeout.\nRun the same command") == 2
    status = read_json(root / "nccl/status.json")
    assert (status["state"], status["step"]) == ("failed", 1)


def test_ranks_go_on_together_when_the_compiler_fails_on_one(runs):
    root, outcomes = runs
    assert_finished(outcomes["uncompiled"])
    assert outcomes["uncompiled"].log.count("Compiled layers are off, as the compiler failed") == 1
    assert logged(root / "uncompiled") == pytest.approx(logged(root / "still"), abs=1e-4)


def test_the_loss_scale_and_the_skipped_steps_resume(runs):
    root, _ = runs
    assert_same_run(root / "half_killed", root / "half")
    for key in ("loss_scale", "skipped_steps", "learning_rate"):
        assert logged(root / "half_killed", key) == logged(root / "half", key)
    assert logged(root / "half", "loss_scale")[-1] < 2**14
    assert logged(root / "half_killed", "loss_translation")[-1] > 0


@pytest.mark.parametrize(("name", "cause"), [("floor", "loss scale is at its floor"), ("diverged", "not been finite")])
def test_a_run_that_cannot_learn_stops_with_advice(runs, name, cause):
    root, outcomes = runs
    assert outcomes[name].statuses == [1, 1]
    assert cause in outcomes[name].log
    assert "--learning_rate" in outcomes[name].log
    assert read_json(root / name / "status.json")["state"] == "failed"
    assert not (root / name / "model").exists()


def test_the_best_model_is_kept_through_a_kill(runs):
    root, _ = runs
    scores = {row["step"]: row["sets"]["validation"]["f1"] for row in read_lines(root / "best/evaluations.jsonl")}
    best = max(scores, key=scores.get)
    assert list(scores) == [2, 4, 6, 8, 10, 12, 14]
    assert best != 14, "this test needs a run whose last model is not its best"
    assert read_json(root / "best/metrics.json")["f1"] == scores[best]
    assert read_lines(root / "best/nbest.jsonl") != read_lines(root / "zero1/nbest.jsonl")  # the last model's answers
    assert {path.name for path in (root / "best/checkpoints").iterdir()} == {f"step-{best}", "step-14"}
    assert weights_bytes(root / "best_killed") == weights_bytes(root / "best") != weights_bytes(root / "zero1")
    assert read_lines(root / "best_killed/evaluations.jsonl") == read_lines(root / "best/evaluations.jsonl")


def test_saving_by_minutes_keeps_the_last_few(runs):
    root, outcomes = runs
    assert outcomes["minutes"].log.count("checkpoints/step-") == 4
    assert {path.name for path in (root / "minutes/checkpoints").iterdir()} == {"step-3", "step-4"}
