"""`mrc-ds prove` on the CPU: its real pieces, and its ways with pieces that fail, crash and hang."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from mrc_ds.proving import large, memory_limits, runner, workloads
from mrc_ds.proving.pieces import Piece, all_pieces
from mrc_ds.proving.report import Row, comparisons
from mrc_ds.proving.workloads import Options
from mrc_ds.system import memory
from mrc_ds.training.zero.engine import Engine
from tests.support import scripted_pieces
from tests.support.files import SAMPLE, read_json

DATA = ["--train_file", SAMPLE / "train.zh.json", "--validation_file", SAMPLE / "dev.zh.json"]


def results(folder):
    return {name: [row["result"] for row in rows] for name, rows in read_json(folder / "proof.json")["pieces"].items()}


def test_a_real_piece_is_run_once_and_reported(cli, tiny, tmp_path, caplog):
    words = "prove", "--output_dir", tmp_path, "--model", tiny, "--only", "runs-esp"
    assert "Still to run: attention, pooling, trial-esp, runs-esp, " in cli(*words, "--minutes", 0)
    text = cli(*words)
    assert text.strip() == (tmp_path / "report.md").read_text().partition("<!--")[0].strip() == cli(*words).strip()
    assert caplog.text.count("Running runs-esp.") == 1
    on_cpu = ["pass", "skip", "skip", "pass"]
    assert results(tmp_path) == {"runs-esp": ["pass"] * 5 if torch.cuda.is_available() else on_cpu}
    assert f"torch {torch.__version__}" in text
    assert "the loss is within" in text
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["logs", "proof.json", "report.md"]


def test_a_peer_runs_alone_whatever_a_launcher_left_in_the_environment(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    cli("prove", "--output_dir", tmp_path, "--model", tiny, "--shapes", "tiny", "--only", "speed-tiny-peer", *DATA)
    assert results(tmp_path) == {"speed-tiny-peer": ["measured"]}


@pytest.mark.parametrize(("gpu", "visible", "seen"), [(True, None, "0"), (True, "3,1", "3"), (False, "0,1", "")])
def test_a_contender_sees_only_the_card_that_we_use(tmp_path, monkeypatch, gpu, visible, seen):
    (tmp_path / "seeing.py").write_text("import json, os; print(json.dumps(dict(os.environ)))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(workloads, "GPU", gpu)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) if visible else monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert workloads.in_child("seeing", {})["CUDA_VISIBLE_DEVICES"] == seen


def test_the_largest_model_is_skipped_in_a_job_with_too_little_memory(monkeypatch):
    monkeypatch.setattr(large, "GPU", True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))
    monkeypatch.setattr(memory, "host_limit", lambda: 64e9)
    (row,) = large.rows(None)
    assert (row.result, row.detail[-10:]) == ("skip", "may use 64")


def test_the_default_chains_memory_is_measured_on_its_fullest_passes(tiny, tmp_path, monkeypatch):
    options, step, passes = Options(tiny, None, None, tmp_path, tmp_path), Engine.step, []
    monkeypatch.setattr(Engine, "step", lambda *given: passes.extend(given[1]) or step(*given))
    monkeypatch.setattr(memory_limits, "STEPS", 1)
    settings, languages = memory_limits.last_stage(options)
    assert memory_limits.train_on_full_windows(settings, languages, "tiny", options)["step"] == 1
    sequences = 3 * (settings["per_device_train_batch_size"] or settings["batch_size"])
    shapes = {(batch.windows.runs, batch.windows.rows) for batch in passes}
    assert shapes == {(sequences, sequences * settings["max_seq_length"])}


@pytest.mark.full
def test_every_piece_runs(cli, tiny, tmp_path):
    text = cli("prove", "--output_dir", tmp_path, "--model", tiny, "--shapes", "tiny", *DATA)
    assert list(results(tmp_path)) == [piece.name for piece in all_pieces(["tiny"])]
    assert all(part in text for part in ("best peer", "usual peer", "compiled layers, tiny esp+xlrc", "two ranks"))
    assert "Still to run" not in text


def test_pieces_that_fail_crash_or_hang_cost_only_their_own_rows(cli, tmp_path, monkeypatch):
    def piece(name, **options):
        return Piece(name, partial(scripted_pieces.act, name), **{"needs": (), **options})

    pieces = [piece("raises"), piece("dies"), piece("hangs"), piece("long", resumes=True), piece("passes")]
    monkeypatch.setattr(runner, "all_pieces", lambda _: [*pieces, piece("needs-data", needs=("data",))])
    monkeypatch.setattr(runner, "PIECE_SECONDS", 2)
    monkeypatch.setattr(runner, "CHILD", scripted_pieces.__name__)
    monkeypatch.setenv("MRC_MIRROR", (tmp_path / "mirror").as_uri())
    monkeypatch.setattr("mrc_ds.data.download._FIRST_PAUSE", 0)
    folder = tmp_path / "proof"
    assert "Some checks failed" in cli("prove", "--output_dir", folder, status=1)
    wanted = {"raises": "fail", "dies": "fail", "hangs": "fail", "long": "pass", "passes": "pass", "needs-data": "skip"}
    assert results(folder) == {name: [result] for name, result in wanted.items()}
    text = (folder / "report.md").read_text()
    assert all(part in text for part in (r"ValueError: a \| \<b>", "Killed", "ran out of time", "--train_file"))
    assert not (folder / ".scratch").exists()
    cli("prove", "--output_dir", folder, "--only", "needs-*", *DATA)
    assert results(folder)["needs-data"] == ["pass"]


def test_ratios_are_held_to_their_targets_once_the_peers_are_in():
    def measured(contender, speed, memory):
        figures = {"windows_per_second": [speed], "memory_gib": memory, "reserved_gib": 40, "predict": 1}
        return Row("", "measured", figures=figures | {"shape": "large", "contender": contender})

    rows = [measured("esp", 400, 27), measured("peer-deepspeed", 200, 30), measured("peer", 250, 30)]
    found = [(row.result, row.ratio) for row in comparisons(rows, gpu=True)]
    assert found == [("pass", 2), ("missed", 0.9), ("pass", 1), ("measured", 1.6)]
    assert comparisons([*rows, measured("peer-compiled", 400, 30)], gpu=True)[-1][1:3] == ("missed", 1)


def test_mistakes_are_refused_and_nothing_is_lost(cli, tmp_path):
    prove = partial(cli, "prove", "--output_dir", tmp_path, "--only", "attention", "--minutes", 0)
    assert "Did you mean attention?" in prove("--only", "atention", status=2)
    assert "Did you mean large?" in prove("--shapes", "larg", status=2)
    assert "absent.json" in prove("--train_file", tmp_path / "absent.json", status=2)
    assert "--minutes" in prove("--minutes", -1, status=2)
    (tmp_path / "report.md").write_text("mine")
    assert "mrc-ds did not write it" in prove(status=2)
    assert (tmp_path / "report.md").read_text() == "mine"
    (tmp_path / "report.md").unlink()
    prove()
    report = (tmp_path / "report.md").read_text()
    (tmp_path / "report.md").write_text(f"My notes.\n{report}")
    assert "report.md" in prove(status=2)
    (tmp_path / "report.md").write_text(report)
    stored = tmp_path / "proof.json"
    elsewhere = stored.read_text().replace(torch.__version__, "1.0")
    stored.write_text(elsewhere)
    prove()  # as after a login node's download, there is nothing to mix up
    stored.write_text(elsewhere.replace('"pieces": {}', '"pieces": {"attention": []}'))
    assert "another card or version" in prove(status=2)
