"""No value that is not finite becomes a label, a translation or an answer."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.decoders import tiny_decoder
from tests.support.files import SAMPLE, read_json, write_lines
from tests.support.launching import assert_finished, command, run_job
from tests.support.translators import make_translator


def scaled(model, folder, ending, factor, **config):
    """A copy whose weights with such a name are so many times as large."""
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    assert any(name.endswith(ending) for name in weights)
    changed = {name: weight * factor if name.endswith(ending) else weight for name, weight in weights.items()}
    save_file(changed, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | config))
    return folder


def align(model, output, *flags, card=80):
    """The sample with itself, which even a random model aligns."""
    files = SAMPLE / "dev.en.json", SAMPLE / "dev.en.json"
    return run_job(command("align", *files, "--model", model, "--output", output, *flags, ranks=1, card=card))


def assert_all_labelled(path):
    rows = [row for article in read_json(path)["data"] for row in article["paragraphs"][0]["qas"]]
    assert len(rows) == 16
    assert all(row["answers"] and 0 < row["label_confidence"] <= 1 for row in rows)


def test_align_stops_when_fp16_overflows_and_goes_on_in_another_precision(tiny, tmp_path):
    model, output = scaled(tiny, tmp_path / "model", "word_embeddings.weight", 1e7), tmp_path / "labels.json"
    failed = align(model, output)
    assert failed.statuses == [1]
    assert "The aligning model's states are not finite. Try --precision bf16 or fp32." in failed.log
    assert not output.exists()
    assert_finished(align(model, output, "--precision=bf16"))
    assert_all_labelled(output)


@pytest.mark.parametrize(("kind", "card"), [("decoder", 75), ("made in bf16", 80)])
def test_align_keeps_out_of_fp16_where_a_reader_would(tiny, tmp_path, kind, card):
    if kind == "decoder":
        model = scaled(tiny_decoder(tmp_path / "small"), tmp_path / "model", "embed_tokens.weight", 1e7)
    else:
        model = scaled(tiny, tmp_path / "model", "word_embeddings.weight", 1e7, dtype="bfloat16")
    assert_finished(align(model, tmp_path / "labels.json", card=card))
    assert_all_labelled(tmp_path / "labels.json")


def test_a_translator_that_gives_nan_writes_nothing(tmp_path, cli):
    model = scaled(make_translator(tmp_path / "m2m", "m2m100"), tmp_path / "model", "fc1.weight", torch.nan)
    words = "translate", SAMPLE / "dev.zh.json", "--model", model, "--source=zh", "--target=en"
    assert "logits are not finite" in cli(*words, "--output", tmp_path / "en.json", status=1)
    assert not (tmp_path / "en.json").exists()


def test_a_yes_or_no_that_is_nan_is_no_answer(trained, tmp_path, cli):
    rows = [{"question": "桥长吗？", "context": "桥很长。", "answer": answer} for answer in ("YES", "NO", "很长")]
    data = write_lines(tmp_path / "data.jsonl", rows)
    run = trained(train_file=str(data), validation_file=None, max_steps=1)
    model = scaled(run / "model", tmp_path / "model", "verdict.weight", torch.nan)
    assert "logits are not finite" in cli("predict", model, data, "--output_dir", tmp_path / "out", status=1)
