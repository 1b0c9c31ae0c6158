"""A run that an earlier release began keeps its labels, windows and segments, where today's would all differ."""

import pytest

from tests.support.files import as_flags, quick_settings, read_json, write_lines
from tests.support.releases import RELEASES, assert_same_training, run_release, unpack

CONTEXT = "1958年に建ち、扉は5つ、窓は多い。" + "山は高く、川は長い。" * 5 + "扉は赤い。"
ANSWERS = ["5", "9", "", {"text": ["扉", "赤い"], "answer_start": [10, len(CONTEXT) - 3]}]


@pytest.mark.full
@pytest.mark.parametrize("release", RELEASES)
def test_a_half_done_run_on_a_half_labelled_sheet_ends_as_it_would_have(release, encoders, tmp_path, cli, caplog):
    rows = [{"question": "何", "context": CONTEXT, "answer": answer} for answer in ANSWERS]
    data = {"train_file": write_lines(tmp_path / "rows.jsonl", rows), "validation_file": None}
    length = {"max_steps": None, "num_train_epochs": 1, "batch_size": 1, "answer_windows_only": True}

    def command(folder):
        return ["train", *as_flags(quick_settings(encoders("bert"), tmp_path / folder, **data, **length))]

    unpack(release, tmp_path)
    run_release(tmp_path, whole=[command("whole")], half=[command("half")])
    cli(*command("half"))
    assert f"Resuming after step 2 of {read_json(tmp_path / 'whole/status.json')['step']}" in caplog.text
    assert_same_training(tmp_path / "half", tmp_path / "whole")
    assert "--can_abstain" in cli(*command("new"), status=2)


@pytest.mark.full
def test_a_half_done_run_goes_on_reading_an_annotations_spans_as_alternatives(tiny, tmp_path, cli):
    spans = [{"start": start, "end": start + 1, "label": "A"} for start in (10, 14)]
    rows = [{"question": question, "text": CONTEXT, "spans": spans, "answer": "accept"} for question in "何誰"]
    data = {"train_file": write_lines(tmp_path / "tasks.jsonl", rows), "validation_file": None, "batch_size": 1}

    def command(folder):
        return ["train", *as_flags(quick_settings(tiny, tmp_path / folder, **data))]

    unpack("7c08c0d", tmp_path)
    run_release(tmp_path, whole=[command("whole")], half=[command("half")])
    cli(*command("half"))
    assert_same_training(tmp_path / "half", tmp_path / "whole")
    cli(*command("new"))
    assert read_json(tmp_path / "new/model/config.json")["mrc_ds"]["tagger"]
