import pytest

from benchmarks import record
from mrc_ds.data.reading.files import Use, read_files
from tests.support.files import SAMPLE, read_json


def test_a_record_scores_as_its_run_did_and_holds_no_text(trained, tmp_path):
    run, path = trained(), tmp_path / "record.json"
    record.main([str(run), str(path), "--command=mrc-ds train", "--hardware=a CPU", "--hours=0.01"])
    stored, examples = read_json(path), read_files([SAMPLE / "dev.zh.json"], Use.SCORE).examples

    again = record.score_again(stored, examples)
    assert list(again) == ["raw", "ilf", "linear"]
    for scoring, scores in again.items():
        assert scores == pytest.approx(stored["scores"][scoring])
    assert again["linear"]["f1"] == pytest.approx(read_json(run / "metrics.json")["f1"])
    assert again["linear"] != again["raw"]
    assert [step for step, _ in stored["loss"]] == [1, 2, 3, 4, 5, 6]
    assert all(len(span) == 2 and all(type(at) is int for at in span) for span in stored["answers"].values())
