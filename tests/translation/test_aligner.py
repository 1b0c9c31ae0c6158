"""Carried labels, with the real multilingual BERT."""

import json

import pytest

from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.translation.carried_labels import Labeller
from tests.support.files import SAMPLE, read_json, write_lines
from tests.support.translators import make_translator, trust_any_alignment


def test_labels_reach_a_script_without_spaces(tmp_path, cli, monkeypatch, caplog):
    encoded, passages = [], Labeller.passages
    monkeypatch.setattr(Labeller, "passages", lambda *given: (found := passages(*given), encoded.extend(found))[0])
    command = (
        "align",
        SAMPLE / "dev.en.json",
        SAMPLE / "dev.zh.json",
        "--output",
        tmp_path / "zh.json",
        "--batch_size=4",
    )
    assert json.loads(cli(*command)) == {"kept": 16, "unsure": 0, "untranslated": 0}
    assert len(encoded) == len(set(encoded)) == 8
    carried = {example.id: example.label.text for example in read_files([tmp_path / "zh.json"], Use.TRAIN).examples}
    assert Scorer("mlqa", "zh").metrics(read_files([SAMPLE / "dev.zh.json"], Use.SCORE).examples, carried)["f1"] > 85
    assert json.loads(cli(*command))["kept"] == 16
    assert "zh.json is finished" in caplog.text
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["zh.json"]


def test_long_passages_every_kind_of_answer_and_a_wrong_translation(tmp_path, cli):
    en, ja = (read_files([SAMPLE / f"train.{language}.json"], Use.TRAIN).examples for language in ("en", "ja"))
    long_en, long_ja = ("\n".join(dict.fromkeys(example.context for example in side[:64])) for side in (en, ja))
    bridge = "The old bridge over the river was built by Wilhelmina Hartog in 1902."
    german = "Die alte Brücke über den Fluss wurde 1902 von Wilhelmina Hartog gebaut."
    cases = {
        "long": (long_en, en[56].label.text, long_ja),
        "word": (bridge, "The old bridge", german),
        "yes": (bridge, "YES", german),
        "none": (bridge, "", german),
        "wrong": (en[0].context, en[0].label.text, ja[72].context),
        "missing": (bridge, "1902", None),
    }
    original = [
        {"id": id, "question": "?", "context": text, "answer": answer} for id, (text, answer, _) in cases.items()
    ]
    translated = [{"id": id, "question": "??", "context": text} for id, (*_, text) in cases.items() if text]
    files = write_lines(tmp_path / "a.jsonl", original), write_lines(tmp_path / "b.jsonl", translated)
    assert json.loads(cli("align", *files, "--can_abstain", "--output", tmp_path / "c.json")) == {
        "kept": 4,
        "unsure": 1,
        "untranslated": 1,
    }
    found = {example.id: example.label for example in read_files([tmp_path / "c.json"], Use.TRAIN).examples}
    assert [found["word"], found["yes"], found["none"]] == [("Die alte Brücke", 0), ("YES", -1), None]
    start = long_ja.index(ja[56].context) + ja[56].label.start
    assert start > 512
    assert found["long"].start == pytest.approx(start, abs=2)
    assert found["long"].end == pytest.approx(start + len(ja[56].label.text), abs=2)
    rows = [row for article in read_json(tmp_path / "c.json")["data"] for row in article["paragraphs"][0]["qas"]]
    assert all(0.3 <= row["label_confidence"] <= 1 for row in rows)


def test_translate_carries_the_answers_onto_a_real_machine_translation(tmp_path, cli):
    row = {"question": "When did it open?", "context": "The library opened in 1987. It is small.", "answer": "1987"}
    flags = (
        "--model=google-t5/t5-small",
        "--source=en",
        "--target=de",
        "--carry_answers",
        "--output",
        tmp_path / "de.json",
    )
    assert json.loads(cli("translate", write_lines(tmp_path / "en.jsonl", [row]), *flags))["kept"] == 1
    (example,) = read_files([tmp_path / "de.json"], Use.TRAIN).examples
    assert ("Bibliothek" in example.context, example.label.text) == (True, "1987")


def test_the_carrying_recipe_makes_its_files_and_trains(tiny, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MRC_TRANSLATOR", str(make_translator(tmp_path / "m2m", "m2m100")))
    monkeypatch.setenv("MRC_ALIGNER", str(tiny))
    trust_any_alignment(monkeypatch.setattr)
    sets = {"squad": ("train-v1.1", "dev-v1.1"), "drcd": ("DRCD_training", "DRCD_dev")}
    for name, files in (sets | {"cmrc2018": ("cmrc2018_train", "cmrc2018_dev")}).items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for file in files:
            sample = SAMPLE / f"dev.{'en' if name == 'squad' else 'zh'}.json"
            (tmp_path / f"data/{name}/{file}.json").write_bytes(sample.read_bytes())
    assert cli("chain", "xlrc_chain_carry", "--model_name_or_path", tiny, "--max_steps=1").count("finished") == 4
    for stage in ("squad_zh", "drcd", "cmrc"):
        assert read_json(f"runs/xlrc_chain_carry/{stage}/log.jsonl")["loss_translation"] > 0
    stored = read_json("runs/xlrc_chain_carry/cmrc/model/config.json")["mrc_ds"]
    assert (stored["head"]["xlrc_form"], stored["answers"]["xlrc_carry"], stored["languages"]) == (
        "stable",
        True,
        ["en"],
    )
