"""Faults that must cost no work, and must not pass for success."""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from mrc_ds import Settings, fit
from mrc_ds.data.reading import sets
from mrc_ds.system import files
from mrc_ds.training import trainer
from mrc_ds.training.evaluation import Evaluator
from mrc_ds.training.zero.engine import Engine
from tests.support.files import SAMPLE, as_flags, logged, quick_settings, read_json, weights_bytes, write_lines
from tests.support.launching import free_ports


@pytest.fixture
def flags(tiny, tmp_path):
    return lambda folder="run", **changes: as_flags(quick_settings(tiny, tmp_path / folder, **changes))


def assert_ends_without_a_step(cli, words, run, reference, monkeypatch):
    monkeypatch.setattr(Engine, "step", lambda *_: pytest.fail("a step was trained again"))
    assert json.loads(cli("train", *words)) == read_json(reference / "metrics.json")
    assert weights_bytes(run) == weights_bytes(reference)
    assert logged(run) == logged(reference)
    assert not (run / "checkpoints").exists()


def test_a_final_model_that_cannot_be_written_loses_no_step(flags, trained, tmp_path, cli, monkeypatch):
    reference, limits = trained(), resource.getrlimit(resource.RLIMIT_FSIZE)
    size = (reference / "model/model.safetensors").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size * 3 // 4, limits[1]))  # as `ulimit -f` does
    try:
        assert "Its weights are safe in" in cli("train", *flags(), status=1)
        assert "could not be written" in cli("train", *flags(), status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "--seed: was 42" in cli("train", *flags(seed=1), status=2)
    assert_ends_without_a_step(cli, flags(), tmp_path / "run", reference, monkeypatch)


def test_a_final_evaluation_that_fails_loses_no_step(flags, trained, tmp_path, cli, monkeypatch):
    reference = trained()
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "finish", lambda *_: bytearray(2**60))
        assert "Out of memory" in cli("train", *flags(), status=1)
    assert_ends_without_a_step(cli, flags(), tmp_path / "run", reference, monkeypatch)


class Killed(BaseException):
    pass


def test_a_kill_while_the_model_card_is_written_blocks_no_resuming(flags, trained, tmp_path, cli, monkeypatch):
    def half_written(folder, *_):
        (folder / ".README.md.node-7.partial").write_text("# A mo")
        raise Killed

    reference = trained()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(trainer, "write_model_card", half_written)
        cli("train", *flags())
    assert_ends_without_a_step(cli, flags(), tmp_path / "run", reference, monkeypatch)
    assert sorted(os.listdir(tmp_path / "run/model")) == sorted(os.listdir(reference / "model"))


def test_a_kill_while_a_folder_is_deleted_leaves_no_half_of_it_under_its_name(tmp_path, monkeypatch):
    def half_deleted(folder, **_):
        (folder / "config.json").unlink()
        raise Killed

    (tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "model" / name).touch()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(shutil, "rmtree", half_deleted)
        files.remove(tmp_path / "model")
    assert not (tmp_path / "model").exists()
    files.remove_leftovers(tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("changes", [{"max_steps": 30}, {"max_steps": 2, "validation_file": None}])
def test_a_run_that_diverges_fails_and_advises_no_fp32_in_fp32(flags, tmp_path, cli, changes):
    message = cli("train", *flags(learning_rate=1e30, **changes), status=1).splitlines()[-1]
    assert "Lower --learning_rate" in message
    assert "--precision" not in message
    assert not (tmp_path / "run/model").exists()


def test_an_empty_status_blocks_no_resuming_and_retrains_nothing(flags, trained, tmp_path, cli, monkeypatch, caplog):
    reference, step = trained(), Engine.step
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda *arguments: signal.raise_signal(signal.SIGTERM) or step(*arguments))
        cli("train", *flags(), status=128 + signal.SIGTERM)
    (tmp_path / "run/status.json").write_text("")
    cli("train", *flags())
    assert "Resuming after step 1" in caplog.text
    (tmp_path / "run/status.json").write_text("")
    assert_ends_without_a_step(cli, flags(), tmp_path / "run", reference, monkeypatch)


def test_a_file_replaced_while_a_run_starts_poisons_nothing(flags, trained, tmp_path, cli, monkeypatch):
    data, read = shutil.copy(SAMPLE / "train.zh.json", tmp_path / "d.json"), sets.read_files
    words = flags(train_file=data, cache_dir=tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.setattr(sets, "read_files", lambda *a, **k: shutil.copy(SAMPLE / "train.ja.json", data) and read(*a, **k))
        assert "changed while the run was starting" in cli("train", *words, status=2)
    shutil.copy(SAMPLE / "train.zh.json", data)
    cli("train", *words)
    assert weights_bytes(tmp_path / "run") == weights_bytes(trained())


def test_a_resumed_run_keeps_to_the_commit_of_its_hub_model(tiny, tmp_path, cli, monkeypatch):
    asked, head, step = [], ["a" * 40], Engine.step

    def hub(name, revision):
        asked.append(revision)
        return shutil.copytree(tiny, tmp_path / (revision or head[0]), dirs_exist_ok=True)

    monkeypatch.setattr("mrc_ds.system.hub._own_folder", hub)
    words = as_flags(quick_settings("team/encoder", tmp_path / "run", max_steps=2))
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda *arguments: signal.raise_signal(signal.SIGTERM) or step(*arguments))
        cli("train", *words, status=128 + signal.SIGTERM)
    head[0] = "b" * 40
    assert set(asked) == {None}
    asked.clear()
    cli("train", *words)
    assert set(asked) == {read_json(tmp_path / "run/status.json")["fingerprint"]["model_commit"]} == {"a" * 40}


def test_the_cache_stores_each_set_once_and_can_be_listed_and_pruned(tiny, tmp_path, cli, monkeypatch):
    cache = tmp_path / "cache"
    (killed := cache / f".{'0' * 32}.host-1.partial").mkdir(parents=True)
    (cache / "mine").mkdir()

    def train(name, language):
        changes = {"cache_dir": cache, "validation_file": SAMPLE / f"dev.{language}.json", "max_steps": 0}
        fit(Settings(**quick_settings(tiny, tmp_path / name, **changes)))
        return [len(list(cache.glob(f"*/{role}.arrow"))) for role in ("train", "windows")]

    assert [train("a", "zh"), train("b", "ja")] == [[1, 1], [1, 2]]
    assert not killed.exists()
    monkeypatch.setattr("mrc_ds.data.windows.cache._code_digest", lambda: ["of other code"])
    assert train("c", "zh") == [2, 3]
    assert "5 entries" in cli("cache", "--cache_dir", cache)
    old = next(cache.glob("*/train.arrow")).parent
    for path in (old, old.with_suffix(".lock")):
        os.utime(path, (time.time() - 10 * 86400,) * 2)
    assert "Deleted 1 entries" in cli("cache", "--cache_dir", cache, "--prune", 7)
    assert not old.exists()
    cli("cache", "--cache_dir", cache, "--prune", 0)
    assert [path.name for path in cache.iterdir() if path.is_dir()] == ["mine"]


def test_sigterm_ends_a_job_that_waits_for_the_hub_or_another_rank_or_cuts_windows(tiny, tmp_path):
    def terminated(words, is_waiting, **env):
        command = [sys.executable, "-m", "mrc_ds", "train", *as_flags(words)]
        with subprocess.Popen(command, env=os.environ | env, stderr=subprocess.PIPE, text=True) as process:
            try:
                is_waiting(process)
                process.terminate()
                assert "stopped by SIGTERM" in process.communicate(timeout=300)[1]
            finally:
                process.kill()
        assert process.returncode == 128 + signal.SIGTERM

    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(300)
        hub, held = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_ETAG_TIMEOUT": "9999"}, []
        terminated(quick_settings("team/encoder", tmp_path / "a"), lambda _: held.append(silent.accept()), **hub)

    (port,) = free_ports(1)

    def meeting(process):
        while process.poll() is None and not psutil.Process(process.pid).net_connections("tcp")[1:]:
            time.sleep(0.02)  # until it listens and has reached its own store

    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    terminated(quick_settings(tiny, tmp_path / "c"), meeting, **alone)

    def cutting(process):
        while process.poll() is None and not list(tmp_path.glob("cache/.*.partial")):
            time.sleep(0.02)

    rows = [{"question": f"{n}？", "context": "河边，" * 3000, "answer": "河"} for n in range(300)]
    large = {"train_file": write_lines(tmp_path / "d.jsonl", rows), "doc_step": 1, "cache_dir": tmp_path / "cache"}
    terminated(quick_settings(tiny, tmp_path / "b", **large, doc_stride=None), cutting)
    assert not list(tmp_path.glob("cache/*/summary.json"))  # it did not wait for the end


def test_terminal_escapes_in_the_data_reach_no_terminal(tmp_path, cli):
    row = {"id": "a\x1b]0;title\x07\x9b2J", "question": "?", "context": "river", "answer": "sea\x1b[2J"}
    data = write_lines(tmp_path / "d.jsonl", [row, {"question": "?", "context": "river", "answer": "river"}])
    as_json = cli("inspect", data, "--json")
    assert row["id"] in json.loads(as_json)["bad_records"][0]
    command = sys.executable, "-m", "mrc_ds", "convert", data, "--output", tmp_path / "o.jsonl", "--on_bad_record=skip"
    warned = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    for shown in (as_json, cli("inspect", data), cli(*command[3:-1], status=2), warned):
        assert "title" in shown
        assert not set(shown) & set("\x1b\x07\x9b")
