"""Where the confidence is fitted, and what the outputs say where it is not."""

import json
from dataclasses import asdict, astuple, replace

import numpy as np
import pytest

from mrc_ds import Reader
from mrc_ds.data.examples import Example
from mrc_ds.outputs.answer import Answer
from mrc_ds.runs.spec import USUAL_OVERLAP, Calibration, ModelSpec
from mrc_ds.scoring.calibration import fit
from mrc_ds.scoring.confidence import confident_answers, overlap
from mrc_ds.scoring.results import StoredResults
from mrc_ds.training import evaluation
from tests.support.answering import PASSAGES, QUESTION, xquad
from tests.support.files import SAMPLE, as_flags, quick_settings, read_json, read_lines, write_lines
from tests.support.results import write_results


def test_a_run_with_validation_data_fits_it_and_every_output_says_whether(trained, tmp_path, cli):
    data = write_lines(tmp_path / "bare.jsonl", [{"question": QUESTION, "context": PASSAGES[3]}])
    for run, fitted in ((trained(), True), (trained(validation_file=None), False)):
        model, out = run / "model", tmp_path / str(fitted)
        assert (Reader.from_pretrained(model).spec.calibration not in (None, Calibration())) == fitted
        outputs = [json.loads(cli("ask", model, "--question", QUESTION, "--context", PASSAGES[3]))]
        for command in ([data], [SAMPLE / "dev.zh.json"], [SAMPLE / "dev.zh.json", "--several_passages"]):
            outputs.append(json.loads(cli("predict", model, *command, "--output_dir", out)))
            outputs += read_lines(out / "nbest.jsonl")[0]["candidates"]
        assert {output["calibrated"] for output in outputs} == {fitted}
    assert StoredResults.open(trained()).calibration == ModelSpec.read(trained() / "model").calibration


def test_a_run_that_is_stopped_while_it_fits_ends_the_same(trained, tiny, tmp_path, cli, monkeypatch, caplog):
    def stop(*_):
        raise KeyboardInterrupt

    command = "train", *as_flags(quick_settings(tiny, tmp_path))
    for name in ("fit", "judge"):  # before the confidence is stored, and after
        with monkeypatch.context() as patch:
            patch.setattr(evaluation, name, stop)
            cli(*command, status=130)
        assert Reader.from_pretrained(tmp_path / "model").answer(QUESTION, PASSAGES[3]).calibrated == (name == "judge")
    assert json.loads(cli(*command)) == read_json(trained() / "metrics.json")
    assert caplog.text.count("Resuming after step 6 of 6") == 2
    assert ModelSpec.read(tmp_path / "model") == ModelSpec.read(trained() / "model")


def test_the_fit_reads_a_tenth_of_the_windows_that_were_trained_on(tiny, tmp_path, cli, caplog, monkeypatch):
    monkeypatch.setattr(evaluation, "_FEWEST_QUESTIONS", 1)
    rows = [{"question": f"{n}号多长？", "context": f"全长{n}米。", "answer": f"{n}米"} for n in range(100, 140)]
    dev = write_lines(tmp_path / "dev.jsonl", rows)
    cli("train", *as_flags(quick_settings(tiny, tmp_path / "run", validation_file=dev, batch_size=25, max_steps=2)))
    assert "Fitted the confidence on 5 questions" in caplog.text


def test_a_question_in_another_script_is_not_marked_down(tmp_path):
    """A reader that is as sure of each gold answer in whichever language it is asked."""
    sets = {language: xquad(language)[::10] for language in ("en", "zh", "ar")}
    for language, examples in sets.items():
        liked = [{example.references[0].text: 5} for example in examples]
        saved = StoredResults.open(write_results(tmp_path / language, examples, liked))
        means = {}
        for asked_in, asked in sets.items():
            crossed = [replace(own, question=other.question) for own, other in zip(examples, asked, strict=True)]
            decoded = confident_answers(saved.logits, crossed, saved.answers, None)
            means[asked_in] = np.mean([answers[0].confidence for answers in decoded.answers])
        assert min(means.values()) == pytest.approx(means[language], abs=0.03)


@pytest.mark.parametrize(
    ("question", "context", "shares"),
    [
        ("How long is it?", "The mill was built there.", (0, 0)),
        ("Peyton Manning是谁？", "这座桥全长一百二十米。", (0, 0)),  # a name in Latin letters is no other script
        ("桥有多长？", "NBA的Peyton Manning出生于新奥尔良。", (0, 0)),
        ("How long?", "NBA的球员出生于新奥尔良。", (0, 1)),
        ("Peyton 是谁？", "Peyton was born there.", (0.5, 0.5)),
        ("橋の長さは？", "这座桥全长一百二十米。", (0, 1)),
        ("Какой длины мост?", "The bridge is long.", (0, 1)),
        ("?", "", (0, 0)),
    ],
)
def test_only_words_that_the_passage_could_not_hold_are_excused(question, context, shares):
    assert overlap(question, context, Answer("", 0, 1, 0, 0)) == shares


def test_another_script_follows_the_overlap_in_a_fit_without_it_and_a_stored_fit_keeps_its_meaning():
    rng = np.random.default_rng(0)
    rows = np.column_stack([np.ones(2000), rng.random((2000, 4)), np.zeros(2000)])
    found = fit(rows, rng.random(2000) < rows[:, 4] ** 3)
    assert found.overlap > Calibration().overlap + 1
    assert found.other_script == pytest.approx(USUAL_OVERLAP * found.overlap, abs=0.01)
    earlier = {name: value for name, value in asdict(found).items() if name != "other_script"}
    assert astuple(Calibration.from_stored(earlier)) == (*earlier.values(), 0)


def test_unlabelled_questions_count_in_no_score(tmp_path):
    (known,), liked = xquad("en")[:1], xquad("en")[0].references[0].text
    examples = [Example("bare", "?", known.context), known, replace(known, id="none", references=())]
    saved = StoredResults.open(write_results(tmp_path, examples, [{liked: 5}, {liked: 5}, {}], abstains=True))
    assert [saved.metrics[key] for key in ("f1", "total", "unlabelled")] == [100, 2, 1]
    assert saved.metrics["best_threshold"]["f1"] == 100
