"""The same predictions score the same in every command, and a score on what was trained on says so."""

import json
import shutil
from dataclasses import replace

import pytest

from mrc_ds import Settings, fit
from mrc_ds.data.formats.output import write_examples
from tests.support.files import SAMPLE, quick_settings, read_json
from tests.support.lists import DEV, shopping, tagger_run


def as_lists(path, examples):
    """In a form that does not say that the answers are parts."""
    write_examples(path, [replace(example, answer_parts=()) for example in examples])
    return path


def test_lists_of_answers_mean_what_they_meant_to_the_model(tiny, tmp_path, cli):
    dev, run, out = as_lists(tmp_path / "dev.csv", DEV), tmp_path / "run", tmp_path / "out"
    own = {"train_file": as_lists(tmp_path / "train.csv", shopping(9)), "validation_file": dev, "max_steps": 0}
    fit(Settings(**quick_settings(tagger_run(tiny) / "model", run, **own, max_seq_length=32, several_answers=True)))
    export = "export", run / "model", "--format=onnx", "--data", dev, "--output_dir", tmp_path / "onnx"
    scores = {
        "run": read_json(run / "metrics.json"),
        "predict": json.loads(cli("predict", run / "model", dev, "--output_dir", out)),
        "retrieved": json.loads(cli("predict", run / "model", dev, "--several_passages", "--output_dir", out / "all")),
        "evaluate": json.loads(cli("evaluate", dev, out / "predictions.json")),
        "compare": json.loads(cli("compare", dev, run, out, "--json"))["b"],
        "tune": json.loads(cli("tune", out, "--dry_run"))["sets"]["validation"]["before"],
        "export": json.loads(cli(*export))["original"],
        "exported": json.loads(cli("predict", tmp_path / "onnx", dev, "--output_dir", out / "onnx")),
    }
    assert {name: (own["exact_match"], own["f1"]) for name, own in scores.items()} == dict.fromkeys(scores, (100, 100))


def test_where_nothing_says_what_a_list_means_the_user_is_asked(tiny, tmp_path, cli):
    dev, run = as_lists(tmp_path / "dev.csv", DEV), tagger_run(tiny)
    loose = shutil.copy(run / "predictions.json", tmp_path / "loose.json")
    for command in (("predict", run / "model", dev, "--output_dir", tmp_path / "out"), ("evaluate", dev, loose)):
        assert "pass --several_answers" in cli(*command, status=2)
        parts, alternatives = (json.loads(cli(*command, "--several_answers", word))["f1"] for word in ("true", "false"))
        assert parts == 100 > alternatives


def test_a_score_on_trained_questions_is_marked_everywhere(tiny, trained, tmp_path, cli):
    dev = SAMPLE / "dev.zh.json"
    honest, leaky = trained(), trained(train_file=f"{SAMPLE}/train.zh.json,{dev}", keep_checkpoints=True)
    assert "seen_in_training" not in read_json(honest / "metrics.json")
    assert "flatter" not in cli("compare", dev, honest, honest)
    # What the starting model or a teacher has learnt counts too.
    fit(Settings(**quick_settings(leaky / "model", tmp_path / "further", max_steps=0)))
    fit(Settings(**quick_settings(tiny, tmp_path / "student", max_steps=0, teacher=str(leaky / "model"))))
    for name, model in (("predicted", "model"), ("checkpoint", "checkpoints/step-6")):
        cli("predict", leaky / model, dev, "--output_dir", tmp_path / name)
    cli("combine", honest, leaky, "--output_dir", tmp_path / "combined")
    for folder in (leaky, *tmp_path.iterdir()):
        assert read_json(folder / "metrics.json")["seen_in_training"] == 16, folder

    warning = "was scored on 16 questions that were also in its training data"
    assert f"B {warning}" in cli("compare", dev, honest, leaky)
    assert json.loads(cli("compare", dev, honest, leaky, "--json"))["seen_in_training"] == {"a": 0, "b": 16}
    assert "16 of the scored questions were also in the training data" in cli("status", leaky)
    assert "16, of which 16 were trained on" in (leaky / "model/README.md").read_text()
    cli("report", honest, leaky, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert (page.count(warning), page.count("16 of them were also in its training data")) == (1, 1)


@pytest.mark.parametrize("several", [(), ("--several_passages",)])
def test_predict_counts_the_questions_that_it_cut(trained, tmp_path, cli, caplog, several):
    command = "predict", trained() / "model", SAMPLE / "dev.zh.json", *several, "--output_dir", tmp_path
    assert "questions_cut" not in json.loads(cli(*command))
    assert json.loads(cli(*command, "--max_question_length=2"))["questions_cut"] == 16
    assert caplog.text.count("reads only the start of a question of over 2 tokens") == 1
    assert len(json.loads((tmp_path / "nbest.jsonl").open().readline())["candidates"][0]["question_cut_to"]) < 5
