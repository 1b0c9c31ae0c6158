"""Whole runs in this process."""

import fcntl
import gc
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import termios
import weakref

import datasets
import pytest
import torch
import yaml
from safetensors.torch import load_file

from mrc_ds import Reader, Settings, UserError, fit
from mrc_ds.training.zero.engine import Engine
from tests.support.files import (
    ROOT,
    SAMPLE,
    as_flags,
    logged,
    quick_settings,
    read_json,
    read_lines,
    shared,
    weights_bytes,
    write_lines,
)
from tests.support.launching import job, run_jobs
from tests.support.random_kills import PHASES, kill_at_random

BY_HEART = {"dropout": 0, "batch_size": 16, "learning_rate": 5e-3, "logging_steps": 50}


def test_a_tiny_model_learns_32_real_questions_by_heart(encoders, tmp_path, cli, caplog):
    cli("convert", shared("data/cmrc2018/train.json.gz"), "--output", tmp_path / "all.jsonl")
    rows = [row for row in read_lines(tmp_path / "all.jsonl") if len(row["context"]) < 300]
    rows = list({row["context"]: row for row in rows if len(row["answers"]["text"][0]) < 30}.values())[:32]
    data = write_lines(tmp_path / "32.jsonl", rows)
    changes = {"train_file": data, "validation_file": data, "max_seq_length": 384, "max_steps": 100}
    metrics = fit(Settings(**quick_settings(encoders("bert"), tmp_path / "run", **BY_HEART, **changes)))
    assert (metrics["total"], metrics["exact_match"], metrics["metric"]) == (32, 100, "cmrc")
    assert "32 of the 32 questions of the set validation are also in the training data" in caplog.text


def test_a_model_says_yes_no_and_nothing_until_a_stage_is_told_not_to(tiny, tmp_path):
    context = "镇图书馆建于1987年，位于河的西岸。"
    wanted = {"图书馆建于哪一年？": "1987年", "它在西岸吗？": "YES", "有地下室吗？": "NO", "门票多少钱？": ""}
    data = write_lines(
        tmp_path / "d.jsonl",
        [{"question": q, "context": context, "answers": [a] if a else []} for q, a in wanted.items()],
    )
    settings = quick_settings(
        tiny, tmp_path / "first", **BY_HEART, train_file=data, validation_file=data, max_steps=150
    )
    metrics = fit(Settings(**settings))
    assert metrics["unanswerable"] == {"exact_match": 100, "f1": 100, "total": 1}
    assert metrics["best_threshold"]["tuned_on_this_set"]
    answers = Reader.from_pretrained(tmp_path / "first/model").answer(list(wanted), context)
    assert [answer.text for answer in answers] == list(wanted.values())

    spans_only = {"can_abstain": False, "can_say_yes_or_no": False}
    fit(Settings(**quick_settings(tmp_path / "first/model", tmp_path / "second", max_steps=0, **spans_only)))
    answers = Reader.from_pretrained(tmp_path / "second/model").answer(list(wanted), context)
    assert all(answer.text and answer.text == context[answer.start : answer.end] for answer in answers)


def test_run_yaml_repeats_the_run(trained, tmp_path, cli):
    run = trained()
    stored = yaml.safe_load((run / "run.yaml").read_text())
    assert (stored["precision"], stored["scoring"], stored["do_lower_case"]) == ("fp32", "linear", True)
    cli("train", "--config", run / "run.yaml", "--output_dir", tmp_path)
    assert weights_bytes(tmp_path) == weights_bytes(run)
    assert json.loads(cli("train", "--config", run / "run.yaml")) == read_json(run / "metrics.json")
    assert weights_bytes(trained(seed=1)) != weights_bytes(run)


def test_data_may_move_but_not_change(tiny, tmp_path, cli):
    data = shutil.copy(SAMPLE / "train.zh.json", tmp_path / "a.json")
    cli("train", *as_flags(quick_settings(tiny, tmp_path / "run", train_file=data, max_steps=1)))
    moved = data.rename(tmp_path / "b.json")
    flags = as_flags(quick_settings(tiny, tmp_path / "run", train_file=moved, max_steps=1))
    cli("train", *flags)
    moved.write_text(moved.read_text().replace("镇", "县"))
    assert "--train_file: was" in cli("train", *flags, status=2)


def test_several_sets_and_a_test_file_without_answers(tiny, tmp_path):
    test = write_lines(tmp_path / "test.jsonl", [{"id": 7, "question": "哪里？", "context": "在河边。"}])
    files = {"train_file": [SAMPLE / "train.zh.json", SAMPLE / "train.en.json"], "test_file": test}
    files["validation_file"] = {"en": SAMPLE / "dev.en.json", "ja": SAMPLE / "dev.ja.json"}
    assert fit(Settings(**quick_settings(tiny, tmp_path / "run", **files)))["metric"] == "squad"
    assert read_json(tmp_path / "run/eval/ja/metrics.json")["metric"] == "mlqa"
    assert list(read_json(tmp_path / "run/eval/test/predictions.json")) == ["7"]
    assert not (tmp_path / "run/eval/test/metrics.json").exists()


def test_validation_fraction_holds_out_whole_articles(tiny, tmp_path, caplog):
    files = {"train_file": shared("data/xquad/zh.json.gz"), "validation_file": None, "max_seq_length": 512}
    fit(Settings(**quick_settings(tiny, tmp_path, **files, validation_fraction=0.05, max_steps=0)))
    held = read_lines(tmp_path / "questions.jsonl")
    titles = {row["title"] for row in held}
    assert len({row["context"] for row in held}) == 5 * len(titles)  # XQuAD has 5 passages an article
    assert 0.05 * 1190 <= len(held) < 0.1 * 1190
    assert f"{1190 - len(held)} training questions" in caplog.text


def test_dataset_name(trained, tiny, tmp_path, cli):
    for split, name in (("train", "train"), ("validation", "dev")):
        cli("convert", SAMPLE / f"{name}.zh.json", "--output", tmp_path / f"{split}.jsonl")
        rows = datasets.Dataset.from_list(read_lines(tmp_path / f"{split}.jsonl"))
        rows.to_parquet(tmp_path / f"set/{split}.parquet")
    settings = quick_settings(
        tiny, tmp_path / "run", train_file=None, validation_file=None, dataset_name=tmp_path / "set"
    )
    assert fit(Settings(**settings)) == read_json(trained() / "metrics.json")
    assert weights_bytes(tmp_path / "run") == weights_bytes(trained())


def test_skipped_records_are_kept_and_validation_questions_still_count(tiny, tmp_path, caplog):
    good = {"id": "a", "question": "Where?", "context": "By the river.", "answer": "river"}
    rows = [good, good | {"id": "b", "answer": "sea"}, good | {"id": "c", "context": " "}, good | {"question": "What?"}]
    data = write_lines(tmp_path / "d.jsonl", rows)
    settings = quick_settings(tiny, tmp_path / "run", train_file=data, validation_file=data, max_steps=1)
    with pytest.raises(UserError, match=r'question b \(line 2\): the answer "sea"'):
        fit(Settings(**settings))
    for folder in ("run", "cached"):
        caplog.clear()
        assert fit(Settings(**settings | {"output_dir": tmp_path / folder}, on_bad_record="skip"))["total"] == 4
        assert [row["id"] for row in read_lines(tmp_path / folder / "skipped.jsonl")] == ["b", "c", "a"] * 2
        assert "1 training questions give 1 windows" in caplog.text
        assert ("Using the windows cached" in caplog.text) == (folder == "cached")


def test_a_purged_cache_is_built_again(tiny, tmp_path):
    for name in "ab":
        fit(Settings(**quick_settings(tiny, tmp_path / name, cache_dir=tmp_path / "cache", max_steps=2)))
        next(tmp_path.glob("cache/*/train.arrow")).unlink()
    assert logged(tmp_path / "a") == logged(tmp_path / "b")


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_every_shared_case_trains_and_predicts(encoders, tmp_path, kind):
    cases = {
        name: case["answers"] for name, case in read_json(shared("cases/expected.json")).items() if "answers" in case
    }
    files = {name.split(".")[0]: shared(f"cases/{name}") for name in cases}
    changes = {"train_file": list(files.values()), "validation_file": files, "max_steps": 2}
    fit(Settings(**quick_settings(encoders(kind), tmp_path, **changes)))
    for number, (name, answers) in enumerate(zip(files, cases.values(), strict=True)):
        folder = tmp_path / "eval" / name if number else tmp_path
        assert list(read_json(folder / "predictions.json")) == list(answers)


def test_two_jobs_cannot_write_to_one_folder_and_a_killed_one_blocks_nobody(tiny, tmp_path, cli):
    hold = "import sys, pathlib; from mrc_ds.runs.folder import RunFolder\n"
    hold += "with RunFolder(pathlib.Path(sys.argv[1])).lock(): print(flush=True); input()"
    flags = as_flags(quick_settings(tiny, tmp_path, max_steps=1))
    with subprocess.Popen(
        [sys.executable, "-c", hold, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        message = cli("train", *flags, status=2)
        other.kill()
    assert "Another job is writing" in message
    assert f"process {other.pid}" in message
    cli("train", *flags)


def test_ctrl_c_saves_first(trained, tiny, tmp_path, cli, monkeypatch):
    flags, step = as_flags(quick_settings(tiny, tmp_path)), Engine.step
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda *arguments: signal.raise_signal(signal.SIGINT) or step(*arguments))
        cli("train", *flags, status=130)
    assert (tmp_path / "checkpoints/step-1").exists()
    cli("train", *flags)
    assert weights_bytes(tmp_path) == weights_bytes(trained())


def test_a_terminal_gets_a_progress_bar(tiny, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    run = job(quick_settings(tiny, tmp_path / "run", logging_steps=5), ranks=1, on_terminal=[os.ttyname(theirs)])
    printed = run_jobs(tmp_path, {"job": run})["job"].output
    shown = b""
    while select.select([ours], [], [], 0)[0]:
        shown += os.read(ours, 1 << 16)
    assert b"\rtraining: " in shown
    assert json.loads(printed)["total"] == 16  # standard output holds the result alone


def test_a_file_system_without_locks_gets_a_warning(tiny, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    assert fit(Settings(**quick_settings(tiny, tmp_path, max_steps=1)))["total"] == 16
    assert "has no locks" in caplog.text


def test_a_folder_with_someone_elses_model_is_left_alone(tiny, tmp_path, cli):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/pytorch_model.bin").write_bytes(b"theirs")
    assert "model would be lost, and mrc-ds did not write it" in cli(
        "train", *as_flags(quick_settings(tiny, tmp_path)), status=2
    )


def test_running_out_of_memory_names_the_flags_that_help(tiny, tmp_path, cli, monkeypatch):
    flags = as_flags(quick_settings(tiny, tmp_path, max_steps=1))
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda *_: torch.empty(2**50))
        message = cli("train", *flags, status=1)
    assert "--per_device_train_batch_size" in message
    assert "--gradient_checkpointing" in message
    assert "Out of memory" in cli("status", tmp_path)
    cli("train", *flags, "--max_seq_length", 32)  # with no checkpoint to lose, any setting may change


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_seq_length": 600}, "reads at most 512 tokens"),
        ({"train_file": "nowhere.json"}, "nowhere.json does not exist"),
        ({"model_name_or_path": "./nowhere"}, "is not a folder"),
        ({"head": "nowhere:Head"}, "cannot be imported"),
        ({"head": "os:system"}, "not a subclass"),
        ({"head": "xlrc", "validation_translations": f"de={SAMPLE}/dev.en.json"}, "never trains on"),
        ({"head": "xlrc", "train_translations": f"en={SAMPLE}/dev.en.json"}, "shares no question id"),
    ],
)
def test_mistakes_are_named(tiny, tmp_path, cli, changes, message):
    assert message in cli("train", *as_flags(quick_settings(tiny, tmp_path, **changes)), status=2)


def test_the_example_head_of_the_docs_trains_and_loads(tiny, tmp_path, monkeypatch):
    (code,) = [block.split("```")[0] for block in (ROOT / "docs/own-head.md").read_text().split("```python\n")[1:]]
    (tmp_path / "my_head.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    fit(Settings(**quick_settings(tiny, "run", head="my_head:GatedHead", max_steps=30, deepspeed="zero3")))
    for term in ("loss_span", "loss_sentence"):
        assert sum(logged("run", term)[-5:]) < sum(logged("run", term)[:5])
    assert "head.gate.weight" in load_file("run/model/model.safetensors")
    first = read_lines("run/questions.jsonl")[0]
    answer = Reader.from_pretrained("run/model").answer(first["question"], first["context"])
    assert answer.text == read_json("run/predictions.json")[first["id"]]


def test_zero3_leaves_torch_its_own_linear(tiny, tmp_path):
    """DeepSpeed's rounds differently, so a later stage would depend on whether its chain had been interrupted."""
    fit(Settings(**quick_settings(tiny, tmp_path, max_steps=1, validation_file=None, deepspeed="zero3")))
    assert torch.nn.functional.linear is torch._C._nn.linear


@pytest.mark.parametrize("zero", ["zero1", "zero3"])
def test_a_finished_run_frees_its_model(tiny, tmp_path, monkeypatch, zero):
    """A chain runs its stages in one process."""
    alive, close = [], Engine.close

    def watched(engine):
        alive.extend(map(weakref.ref, engine.model.parameters()))
        close(engine)

    monkeypatch.setattr(Engine, "close", watched)
    fit(Settings(**quick_settings(tiny, tmp_path, max_steps=2, deepspeed=zero)))
    gc.collect()
    assert alive
    assert not [ref() for ref in alive if ref() is not None and ref().numel()]


@pytest.mark.full
def test_random_kills(tmp_path):
    rows = list(kill_at_random(tmp_path, 40))
    assert all(row["identical"] for row in rows)
    for kinds in (["chain"], ["zero1", "zero2", "zero3"]):
        assert {phase for row in rows if row["kind"] in kinds for phase in row["killed_in"]} == set(PHASES)
