import re

import pytest

from benchmarks import record
from mrc_ds.data.reading.files import Use, read_files
from tests.support.files import ROOT, SAMPLE, read_json, shared


def test_a_record_scores_as_its_run_did_and_holds_no_text(trained, tmp_path):
    run, path = trained(), tmp_path / "record.json"
    record.main([str(run), str(run), str(path), "--command=mrc-ds train", "--hardware=a CPU", "--hours=0.01"])
    stored, examples = read_json(path), read_files([SAMPLE / "dev.zh.json"], Use.SCORE).examples

    again = record.score_again(stored, examples)
    assert list(again) == ["raw", "ilf", "linear"]
    for scoring, scores in again.items():
        assert scores == pytest.approx(stored["scores"][scoring])
    assert again["linear"]["f1"] == pytest.approx(read_json(run / "metrics.json")["f1"])
    assert again["linear"] != again["raw"]
    assert [step for step, _ in stored["loss"]] == list(range(1, 13))  # six in each stage
    assert all(len(span) == 2 and all(type(at) is int for at in span) for span in stored["answers"].values())


def test_the_figures_for_cmrc_are_those_of_the_recorded_answers():
    stored = read_json(ROOT / "benchmarks/records/cmrc_bert_esp.json")
    examples = read_files([shared("data/cmrc2018/dev.json.gz")], Use.SCORE).examples
    assert len(stored["answers"]) == len(examples) == 3219

    again = record.score_again(stored, examples)
    assert list(again) == ["raw", "ilf", "linear"]
    for scoring, scores in again.items():
        assert scores == pytest.approx(stored["scores"][scoring])
        row = rf"^ *\| `{scoring}`[^|]*\| \**{scores['exact_match']:.1f} / {scores['f1']:.1f}\b"
        for page in ("README.md", "docs/results.md"):
            assert re.search(row, (ROOT / page).read_text(), re.MULTILINE), (page, scoring)
