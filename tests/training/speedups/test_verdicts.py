"""`--speedups auto` on the stand-in card, whose fast paths are made wrong, slow, crashing and hanging.

The faults are in the training process too, so a run that took a faulty path would differ, die or hang.
"""

import errno
import os
import shutil
import signal
import threading

import psutil
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._inductor import compile_fx

from mrc_ds import Settings, fit
from mrc_ds.system import signals
from mrc_ds.system.errors import Interrupted
from mrc_ds.training.speedups import fast_paths, trial, verdicts
from mrc_ds.training.speedups.trial import Finding, Limits, Trial, run_trial
from tests.support.files import XLRC, logged, quick_settings, weights_bytes
from tests.support.launching import assert_finished, job, run_jobs, train_on_card

ALL = tuple(fast_paths.NAMES)


def verdict_line(log):
    (line,) = [line[line.index("Speed-ups") :] for line in log.splitlines() if "Speed-ups" in line]
    return line


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "cache_root", lambda: tmp_path / "cache")
    return tmp_path / "cache/speedups"


def test_two_ranks_act_on_one_verdict_and_resume_with_it(tiny, trained, tmp_path):
    flagship = XLRC | {"xlrc_carry": True, "validation_file": None, "validation_translations": None}
    flagship |= {"dropout": 0, "source_dropout": 0.3, "max_steps": 4, "max_segments": 8}

    def tried(name, cache="cache", **faults):
        own = flagship | {"deepspeed": "zero2", "per_device_train_batch_size": 2, "precision": "fp32"}
        faults["fast_paths_are"] = [{"attention": "wrong", "kernels": "slow", "compile": "hang"}]
        return job(quick_settings(tiny, tmp_path / name, **own), card=80, verdicts_in=[tmp_path / cache], **faults)

    jobs = {
        "first": tried("first", as_a_long_job=[]),
        "stopped": tried("again", as_a_long_job=[], signal_in_step=[2, signal.SIGUSR1]),
        "resumed": tried("again", cache="lost"),
    }
    seen = run_jobs(tmp_path, jobs)
    assert_finished(seen["first"])
    assert_finished(seen["resumed"])
    first, stopped, resumed = (verdict_line(outcome.log) for outcome in seen.values())

    assert first.startswith("Speed-ups, by a trial of")
    used, unused = first.split("Not used: ")
    assert "CUDA graphs" in used
    assert "fused attention (wrong: with 2 heads of width 16, the queries' gradient is off" in unused
    assert "pooling kernels (no faster" in unused
    assert "compiled layers (did not finish in time)" in unused
    assert all(own["replays"] >= 4 * 2 for own in seen["first"].counts)
    assert [len(list(tmp_path.glob(f"cache.{rank}/speedups/*"))) for rank in (0, 1)] == [1, 0]
    for key in ("loss", "grad_norm"):
        assert logged(tmp_path / "first", key) == pytest.approx(logged(trained(**flagship), key), rel=2e-4)

    assert stopped.startswith("Speed-ups, by a trial of")  # only the path that lacked time is tried again
    assert stopped.partition(": ")[2] == first.partition(": ")[2]
    assert resumed.startswith("Speed-ups, as when the run began: CUDA graphs")
    assert "Resuming after step 2" in seen["resumed"].log
    assert weights_bytes(tmp_path / "again") == weights_bytes(tmp_path / "first")


@pytest.mark.parametrize(
    ("faults", "changes", "wanted"),
    [
        (
            {"kernels": "wrong", "graphs": "wrong", "compile": "crash"},
            {"precision": "bf16"},
            [": fused attention (1.00 ×). Not", "kernels (wrong: the", "graphs (wrong: the", "layers (crashed: Killed"],
        ),
        pytest.param(
            {"attention": "hang", "kernels": "raise", "graphs": "greedy"},
            {},
            [
                ": none. Not",
                "attention (did not finish",
                "kernels (crashed: Runtime",
                "graphs (too large",
                "(no faster",
            ],
            marks=pytest.mark.full,
        ),
        pytest.param(
            {},
            {"precision": "fp16"},
            ["attention (1.00 ×), pooling kernels (1.00 ×), CUDA graphs (4.00 ×). Not"],
            marks=pytest.mark.full,
        ),
        pytest.param(
            {},
            {"deepspeed": "zero3"},
            ["attention (1.00 ×), pooling kernels (1.00 ×). Not", "graphs (ZeRO-3"],
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_trial_keeps_faulty_paths_out_of_training(encoders, tmp_path, faults, changes, wanted):
    model = encoders("modernbert") if "deepspeed" in changes else encoders("bert")
    changes = changes | {"max_segments": 8, "max_steps": 3, "validation_file": None}
    trying = {"fast_paths_are": [faults], "as_a_long_job": [], "verdicts_in": [tmp_path / "cache"]}
    line = verdict_line(train_on_card(quick_settings(model, tmp_path / "auto", **changes), **trying).log)
    assert all(part in line for part in wanted), line
    if "graphs" in faults:  # the same run on a sound card, with only those paths that this one was left with
        sound = {"speedups": "off"} if "attention" in faults else {"cuda_graphs": False, "torch_compile": False}
        train_on_card(quick_settings(model, tmp_path / "sound", **changes, **sound))
        assert weights_bytes(tmp_path / "auto") == weights_bytes(tmp_path / "sound")


@pytest.fixture
def choose(cache, tmp_path, monkeypatch):
    """Chooses as on a card whose trials find `choose.findings`. `choose.trials` has the paths of each."""
    monkeypatch.setattr(fast_paths, "is_gpu", lambda device: True)

    def run(passes=10**4, shape="base", resumes=False, obstacles=(), **flags):
        job = verdicts.Job({"shape": shape}, "esp", passes, resumes, tmp_path / "speedups.json", lambda *both: both)
        return verdicts.choose(Settings(**flags), dict.fromkeys(obstacles, "it cannot"), job)

    times = {"attention": (60, 46, 0), "kernels": (46, 46, 0), "graphs": (46, 36, 4), "compile": (36, 34, 15)}
    run.findings = {path: Finding(path, "passed", "", a / 1e3, b / 1e3, s) for path, (a, b, s) in times.items()}
    run.trials = []

    def run_trial(both):
        paths, run.passed = both
        run.trials.append(paths)
        return [*map(run.findings.get, paths)]

    monkeypatch.setattr(verdicts, "run_trial", run_trial)
    return run


def test_what_is_used_depends_on_the_length_of_the_job(choose):
    assert choose(passes=499) == {"attention", "kernels"}
    assert not choose.trials
    assert choose(passes=10**4) == set(ALL)
    assert choose(passes=450) == {"attention", "kernels", "graphs"}
    assert choose(passes=300) == {"attention", "kernels"}
    assert choose.trials == [ALL]


def test_flags_decide_and_obstacles_hold(choose, caplog):
    assert choose(speedups="off") == set()
    assert choose(speedups="off", cuda_graphs=True) == {"graphs"}
    assert choose(speedups="on", torch_compile=False, obstacles=["kernels"]) == {"attention", "graphs"}
    assert "graphs" not in choose(speedups="on", cuda_graphs=True, obstacles=["graphs"])
    assert "--cuda_graphs is off, as it cannot." in caplog.text
    assert not choose.trials
    assert choose(cuda_graphs=False) == {"attention", "kernels", "compile"}
    assert choose.trials == [("attention", "kernels", "compile")]


def test_a_trial_is_repeated_only_for_a_new_shape_a_damaged_cache_or_once_if_in_doubt(choose, cache):
    choose.findings["compile"] = Finding("compile", "crashed")
    assert [len(choose()) for _ in range(3)] == [3] * 3
    assert len(choose.trials) == 2
    choose(shape="large", resumes=True)  # as on another card
    assert len(choose.trials) == 3
    for file in cache.iterdir():
        file.write_text('{"attempts": 1, "findi')
    choose()
    assert len(choose.trials) == 4


def test_a_trial_that_ran_out_of_time_goes_on_for_as_long_as_it_gets_further(choose):
    in_time = dict(choose.findings)
    choose.findings |= {path: Finding(path, "untried", trial.OUT_OF_TIME) for path in ALL}  # as on a cold disk
    assert choose() == {"attention", "kernels"}
    choose.findings |= {"attention": in_time["attention"], "kernels": Finding("kernels", "late")}
    assert choose(resumes=True) == choose(resumes=True, passes=499) == {"attention"}
    assert choose.trials == [ALL] * 2
    choose.findings = in_time
    assert choose(resumes=True) == choose(resumes=True) == choose() == set(ALL)
    assert (choose.trials[2:], choose.passed) == ([ALL[1:]], ALL[:1])


def test_a_trial_that_never_has_time_enough_is_given_up(choose, cache):
    choose.findings |= {path: Finding(path, "untried", trial.OUT_OF_TIME) for path in ALL}
    assert [choose(resumes=resumes) for resumes in (False, True, True, False)] == [{"attention", "kernels"}] * 4
    shutil.rmtree(cache)  # the run itself remembers
    assert choose(resumes=True) == {"attention", "kernels"}
    assert choose.trials == [ALL] * 2


def test_a_trial_that_a_signal_cut_short_is_not_remembered(choose, cache, monkeypatch):
    monkeypatch.setattr(verdicts, "run_trial", lambda _: os.kill(os.getpid(), signal.SIGUSR1) or [])
    with pytest.raises(Interrupted):
        choose()
    assert not cache.exists()


@pytest.mark.parametrize(
    ("failing", "changes"),
    [
        ("forward", {"gradient_checkpointing": True, "deepspeed": "zero2"}),
        ("backward", {"per_device_train_batch_size": 3}),
    ],
)
def test_a_run_goes_on_when_the_compiler_fails(tiny, trained, tmp_path, monkeypatch, caplog, failing, changes):
    """Torch really traces the layers. Only the last stage, which would write the kernels, is a stand-in."""

    def stale(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    still = {"dropout": 0, "max_steps": 3, "max_segments": 8, "validation_file": None}
    wanted = logged(trained(**still))
    monkeypatch.setattr(compile_fx, "compile_fx_forward", lambda graph, *_, **__: make_boxed_func(graph.forward))
    monkeypatch.setattr(compile_fx, f"compile_fx_{failing}", stale)
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        fit(Settings(**quick_settings(tiny, tmp_path, speedups="off", torch_compile=True, **still, **changes)))
    torch.compiler.reset()
    (warning,) = [line for line in caplog.messages if " off, as " in line]
    assert warning == "Compiled layers are off, as the compiler failed: [Errno 116] Stale file handle"
    assert logged(tmp_path) == pytest.approx(wanted, rel=2e-4)


def test_graphs_are_captured_without_the_compiler_if_that_fails(tiny, trained, tmp_path):
    still = {"dropout": 0, "max_steps": 3, "max_segments": 8, "validation_file": None}
    asked = quick_settings(tiny, tmp_path, **still, torch_compile=True, cuda_graphs=True)
    outcome = train_on_card(asked)
    (warning,) = [line for line in outcome.log.splitlines() if " off, as " in line]
    assert "Compiled layers are off, as the compiler failed: the stand-in card has no Triton" in warning
    assert outcome.counts[0]["replays"] >= 3
    assert logged(tmp_path) == pytest.approx(logged(trained(**still)), rel=2e-4)


def test_another_child_goes_on_after_a_crash(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "dying.py").write_text(
        """
import json, os, pathlib, sys
mark = pathlib.Path(__file__).with_suffix(".second")
rows = [{"path": "graphs", "outcome": "slow"}]
if not mark.exists():
    rows = [{"path": "attention", "outcome": "passed"}, {"path": "kernels"}]
pathlib.Path(sys.argv[2]).write_text("".join(json.dumps(row) + "\\n" for row in rows))
mark.touch()
os.kill(os.getpid(), 9)
"""
    )
    monkeypatch.setattr(trial, "CHILD", "dying")
    found = run_trial(Trial(*[None] * 11, paths=ALL[:3]))
    assert found == [Finding("attention", "passed"), Finding("kernels", "crashed", "Killed"), Finding("graphs", "slow")]


def test_a_child_that_cannot_start_or_never_speaks_costs_only_the_time(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "refused.py").write_text("raise SystemExit('all CUDA-capable devices are busy')")
    (tmp_path / "silent.py").write_text("import time; time.sleep(3600)")
    job, before = Trial(*[None] * 11, paths=ALL), set(psutil.Process().children())
    monkeypatch.setattr(trial, "CHILD", "refused")
    cause = "the trial could not start: all CUDA-capable devices are busy"
    assert run_trial(job) == [Finding(path, "untried", cause) for path in ALL]
    monkeypatch.setattr(trial, "CHILD", "silent")
    assert run_trial(job, Limits(0.3, {})) == [Finding(path, "untried", "the time ran out") for path in ALL]
    with pytest.raises(Interrupted), signals.deferred():
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        assert {finding.outcome for finding in run_trial(job, Limits(3600, {}))} == {"untried"}
        signals.stop_if_asked()
    assert set(psutil.Process().children()) <= before
