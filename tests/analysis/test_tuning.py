import json
import shutil

import pytest

from mrc_ds import Reader
from mrc_ds.analysis.tuning import search
from mrc_ds.scoring.results import StoredResults
from tests.support.files import SAMPLE, read_json, write_lines


def test_the_search_scores_each_choice_as_decoding_would(trained, tmp_path):
    none = write_lines(
        tmp_path / "none.jsonl",
        [{"question": f"谁{n}？", "context": "无人在此。", "answer": "人" * (n % 2)} for n in range(6)],
    )
    for run in (trained(), trained(train_file=f"{SAMPLE}/train.zh.json,{none}", validation_file=none)):
        saved = StoredResults.open(run)
        trials = list(search(saved, (3,)))
        assert len(trials) == 2 * 17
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
    assert vars(Reader.from_pretrained(run / "model").spec.answers) == found["answers"]
    for name, language in (("dev", "zh"), ("tuning", "ja")):
        metrics = json.loads(
            cli("predict", run / "model", SAMPLE / f"dev.{language}.json", "--output_dir", tmp_path / name)
        )
        assert metrics["f1"] == pytest.approx(found["sets"][name]["after"]["f1"])
        assert metrics.get("tuned_on_this_set", False) == found["sets"][name]["tuned_on_this_set"] == (name == "tuning")
    assert "It has: dev, tuning" in cli("tune", run, "--on", "test", status=2)
