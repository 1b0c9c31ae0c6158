import json
import shutil
from dataclasses import astuple, replace

import numpy as np
import pytest

from mrc_ds import Reader
from mrc_ds.analysis import tuner
from mrc_ds.analysis.confidence_fit import calibration_error
from mrc_ds.analysis.tuner import search
from mrc_ds.data.examples import Example, Reference
from mrc_ds.runs.logits import Logits
from mrc_ds.runs.spec import Calibration
from mrc_ds.scoring.calibration import fit, with_wrong_passages
from mrc_ds.scoring.confidence import chances
from mrc_ds.scoring.results import StoredResults
from mrc_ds.search.negatives import wrong_passages
from mrc_ds.settings.groups import AnswerSettings
from tests.support.answering import SQUAD_MODEL, xquad
from tests.support.disks import largest_file
from tests.support.files import SAMPLE, read_json, write_lines
from tests.support.hub import mock_hub


def test_the_search_scores_each_choice_as_decoding_would(trained, tmp_path):
    none = write_lines(
        tmp_path / "none.jsonl",
        [{"question": f"谁{n}？", "context": "无人在此。", "answers": ["人"] * (n % 2)} for n in range(6)],
    )
    for run in (trained(), trained(train_file=f"{SAMPLE}/train.zh.json,{none}", validation_file=none)):
        saved = StoredResults.open(run)
        trials = list(search(saved, (3,)))
        assert len(trials) == 2 * 26
        for settings, score in trials:
            metrics = saved.judged(settings).metrics
            assert list(score) == pytest.approx([metrics["exact_match"], metrics["f1"]])


def test_the_choice_is_stored_and_marked_where_it_was_tuned(trained, tmp_path, cli):
    run = shutil.copytree(
        trained(validation_file=f"dev={SAMPLE}/dev.zh.json,tuning={SAMPLE}/dev.ja.json"), tmp_path / "run"
    )
    config = read_json(run / "model/config.json")
    assert json.loads(cli("tune", run, "--dry_run"))["sets"]["dev"]["tuned_on_this_set"]
    assert read_json(run / "model/config.json") == config

    found = json.loads(cli("tune", run, "--on", "tuning"))
    assert sum(found["sets"]["tuning"]["after"].values()) > sum(found["sets"]["tuning"]["before"].values())
    spec = Reader.from_pretrained(run / "model").spec
    assert spec.answers == AnswerSettings(**found["answers"])
    assert spec.calibration not in (None, Calibration())
    assert found["confidence"]["questions"] == read_json(run / "eval/tuning/metrics.json")["total"]
    for name, language in (("dev", "zh"), ("tuning", "ja")):
        metrics = json.loads(
            cli("predict", run / "model", SAMPLE / f"dev.{language}.json", "--output_dir", tmp_path / name)
        )
        assert metrics["f1"] == pytest.approx(found["sets"][name]["after"]["f1"])
        assert metrics.get("tuned_on_this_set", False) == found["sets"][name]["tuned_on_this_set"] == (name == "tuning")
    assert "It has: dev, tuning" in cli("tune", run, "--on", "test", status=2)


def test_the_fit_finds_the_weights_that_made_the_outcomes():
    rng, true = np.random.default_rng(0), Calibration(-1.0, 0.3, -0.1, 0.8, 2.0, 0.5)
    rows = np.column_stack([np.ones(20000), rng.normal(0, 1, (20000, 5)) * [5, 5, 1, 0.5, 0.5]])
    right = rng.random(20000) < 1 / (1 + np.exp(-rows @ astuple(true)))
    found = fit(rows, right)
    assert astuple(found) == pytest.approx(astuple(true), abs=0.1)
    assert calibration_error(chances(rows, found), right) < 0.02 < 0.1 < calibration_error(chances(rows, None), right)
    assert calibration_error(np.array([0.05, 0.91, 0.99, 1]), np.array([0, 1, 0, 1])) == pytest.approx(0.95 / 4)


def test_a_wrong_passage_never_holds_the_answer():
    examples = [
        Example(str(n), f"{n}?", f"{n % 3} and {n}th", (Reference(f"{n % 3} and", 0),), str(n // 5)) for n in range(40)
    ]
    wrong = with_wrong_passages(examples, 30)
    assert len(wrong) == 30
    assert not any(examples[place].references[0].text in example.context for place, example in wrong.items())
    assert with_wrong_passages(examples[:1], 30) == {}


def test_a_passage_with_its_own_answer_to_the_same_question_is_not_a_wrong_one():
    leases = [Example(rent, "What rent?", f"{rent} is the rent.", (Reference(rent, 0),)) for rent in ("950", "420")]
    examples = [*leases, Example("none", "What rent?", "The rent is not yet agreed.", ())]
    for wrong in (with_wrong_passages(examples, 9).values(), wrong_passages(examples, 2)):
        assert [own.context for own in wrong] == [examples[2].context] * 2


def test_a_transformers_model_is_tuned_to_abstain(tmp_path, cli):
    asked = sorted(xquad("en")[::20], key=lambda example: len(example.context))[:6]
    rows = [{"question": e.question, "context": e.context, "answer": e.references[0].text} for e in asked[:3]]
    rows += [{"question": e.question, "context": asked[0].context, "answers": []} for e in asked[3:]]
    data, out, tuned = write_lines(tmp_path / "data.jsonl", rows), tmp_path / "out", tmp_path / "tuned"
    before = json.loads(cli("predict", SQUAD_MODEL, data, "--output_dir", out))
    assert (before["abstains"], before["answers"]["null_score_diff_threshold"]) == (True, 0)

    shutil.copytree(out, tmp_path / "first")
    assert "--output_dir" in cli("tune", out, "--model", SQUAD_MODEL, status=2)
    found = json.loads(cli("tune", out, "--model", SQUAD_MODEL, "--output_dir", tuned))
    after = json.loads(cli("predict", tuned, data, "--output_dir", out))
    assert (after["abstains"], Reader.from_pretrained(tuned).spec.foreign) == (True, False)
    assert after["f1"] == found["sets"]["validation"]["after"]["f1"] >= before["best_threshold"]["f1"] - 1e-9
    assert StoredResults.open(out).calibration == Reader.from_pretrained(tuned).spec.calibration is not None
    assert "not empty" in cli("tune", out, "--model", tuned, "--output_dir", tmp_path, status=2)
    with largest_file(1 << 20):
        message = cli("tune", tmp_path / "first", "--model", SQUAD_MODEL, "--output_dir", tmp_path / "full", status=1)
    assert "Make room" in message
    assert not list(tmp_path.glob("*full*"))


def test_only_the_model_that_wrote_the_logits_is_tuned(trained, tmp_path, cli, monkeypatch, caplog):
    right, wrong, out = trained() / "model", trained(head="span") / "model", tmp_path / "out"
    cli("predict", right, SAMPLE / "dev.zh.json", "--output_dir", out)
    cli("predict", wrong, f"other={SAMPLE / 'dev.zh.json'}", "--output_dir", out)
    with mock_hub(monkeypatch, tmp_path / "hub", {"main": wrong, "v1": right}):
        command = "tune", out, "--model", "team/reader", "--output_dir", tmp_path / "tuned"
        assert "did not write the logits" in cli(*command, status=2)
        assert not (tmp_path / "tuned").exists()
        assert list(json.loads(cli(*command, "--model_revision", "v1"))["sets"]) == ["validation"]
    assert "holds no model" in cli("tune", out, "--output_dir", tmp_path / "other", status=2)
    cli("report", out, "--model", wrong, "--output", tmp_path / "report.html")
    assert "so the page does not look inside" in caplog.text

    for _ in range(2):
        for folder in (trained(), out):
            cli("tune", folder, "--model", tmp_path / "tuned", "--dry_run", "--calibration_questions", 0)
            assert "did not write the logits" in cli("tune", folder, "--model", wrong, "--dry_run", status=2)
        # Again with logits as earlier releases wrote them.
        replace(Logits.load(out / "logits.safetensors"), model=None).save(out / "logits.safetensors")


def test_files_that_appear_in_the_output_meanwhile_stay(trained, tmp_path, cli, monkeypatch):
    def searching(saved):
        (tmp_path / "notes.txt").write_text("mine")
        return search(saved, (3,))

    monkeypatch.setattr(tuner, "search", searching)
    cli("tune", trained(), "--output_dir", tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert Reader.from_pretrained(tmp_path).spec.tuned_on
