"""What each earlier release really stored opens whole. Its own code, taken from git, writes the files."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from mrc_ds.outputs.gate import gated_spans
from mrc_ds.scoring.results import StoredResults
from tests.support.files import (
    DEV_TRANSLATIONS,
    SAMPLE,
    XLRC,
    as_flags,
    logged,
    quick_settings,
    read_json,
    read_lines,
    weights_bytes,
    write_lines,
)
from tests.support.releases import RELEASES, assert_same_training, run_release, unpack

ENGLISH = {"train_file": SAMPLE / "train.en.json", "validation_file": SAMPLE / "dev.en.json"}
RUNS = ("span", "esp", "xlrc", "both", "own", "distilbert", "modernbert")
HALF_DONE = ("both", "own", "distilbert", "modernbert")


@pytest.fixture(scope="module", params=RELEASES)
def stored(request, tiny, encoders, tmp_path_factory):
    """The folder with the old code and its files, and a function that gives each run's command."""
    root = tmp_path_factory.mktemp(request.param)
    unpack(request.param, root)
    (root / f"head_{request.param}.py").write_text(
        (root / "docs/own-head.md").read_text().split("```python\n")[1].split("```")[0]
    )
    yes = write_lines(root / "yes.jsonl", [{"id": "y", "question": "是吗？", "context": "是的。", "answer": "YES"}])
    runs = {
        "span": (tiny, {"head": "span"}),
        "esp": (tiny, {"esp_alpha": 0.3, "esp_ssl": False}),
        "xlrc": (tiny, XLRC | {"head": "xlrc", "xlrc_scale": "sqrt"}),
        "both": (tiny, XLRC | {"train_file": f"{SAMPLE}/train.zh.json,{yes}", "weight_decay": 0.1}),
        "carry": (tiny, XLRC | {"head": "xlrc", "xlrc_carry": True}),
        "own": (tiny, {"head": f"head_{request.param}:GatedHead"}),
        "distilbert": (encoders("distilbert", small=True), {}),
        "modernbert": (encoders("modernbert"), ENGLISH),
    }

    def command(name, folder):
        if name == "chain":
            flags = {"model_name_or_path": tiny, "max_steps": 4, "logging_steps": 1, "output_dir": root / folder / name}
            return ["chain", "demo_chain", *as_flags(flags)]
        model, changes = runs[name]
        return ["train", *as_flags(quick_settings(model, root / folder / name, max_steps=4, **changes))]

    english = read_json(SAMPLE / "dev.en.json")["data"]
    texts = [t for a in english for p in a["paragraphs"] for t in (p["context"], *(q["question"] for q in p["qas"]))]
    (root / "en.txt").write_text("\n".join(texts))
    corpus = ["translate", f"{SAMPLE}/dev.zh.json", "--import_texts=en.txt", "--source=zh", "--target=en"]
    export = [["translate", f"{SAMPLE}/dev.zh.json", "--export_texts=zh.txt"]]
    whole = (*RUNS, "chain", *["carry"] * (request.param != "7e081ff"))  # which could not carry yet
    run_release(
        root,
        whole=[*(command(name, "whole") for name in whole), *export, [*corpus, "--output=corpus.json"]],
        half=[command(name, "half") for name in (*HALF_DONE, "chain")],
    )
    head = root / f"head_{request.param}.py"  # its author takes the changelog's step
    head.write_text(head.read_text().replace("mrc_ds.modeling.heads", "mrc_ds.heads.contract"))
    return root, command


@pytest.fixture(autouse=True)
def _beside_the_users_head(stored, monkeypatch):
    monkeypatch.chdir(stored[0])
    monkeypatch.setattr(sys, "path", sys.path.copy())


def assert_same_answers(found, wanted):
    for ours, theirs in zip(read_lines(found / "nbest.jsonl"), read_lines(wanted / "nbest.jsonl"), strict=True):
        best = theirs["candidates"][0]
        assert {key: ours["candidates"][0][key] for key in best} == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_model_answers_as_it_did_and_its_run_stays_finished(stored, name, cli, tmp_path):
    root, command = stored
    run, data = root / "whole" / name, SAMPLE / f"dev.{'en' if name == 'modernbert' else 'zh'}.json"
    translations = [f"--translations={DEV_TRANSLATIONS}"] * (name in ("xlrc", "both"))
    cli("predict", run / "model", data, *translations, "--output_dir", tmp_path)
    assert_same_answers(tmp_path, run)
    for again in (command(name, "whole"), ["train", "--config", run / "run.yaml"]):
        assert json.loads(cli(*again)) == read_json(run / "metrics.json")
    assert json.loads(cli("tune", run, "--dry_run"))["sets"]["validation"]["before"]["f1"] == pytest.approx(
        read_json(run / "metrics.json")["f1"]
    )


@pytest.mark.parametrize("name", HALF_DONE)
def test_a_half_done_run_answers_and_goes_on(stored, name, cli, caplog):
    root, command = stored
    cli("ask", root / "half" / name / "checkpoints/step-2", "--question=哪里？", "--context=在河边。")
    cli(*command(name, "half"))
    assert "Resuming after step 2 of 4" in caplog.text
    assert "under today's rules" in caplog.text
    # The first release trained XLRC in the published form, whose forward pass is the same and whose gradients are not.
    if (root.name.startswith("7e081ff"), name) == (True, "both"):
        assert logged(root / "half/both")[:3] == pytest.approx(logged(root / "whole/both")[:3], abs=1e-6)
    else:
        assert_same_training(root / "half" / name, root / "whole" / name)


@pytest.mark.parametrize("stored", ["62f13b2"], indirect=True)
@pytest.mark.parametrize("name", ["span", "esp", "carry"])
def test_a_new_run_trains_to_the_same_bits_as_under_the_last_release(stored, name, cli):
    root, command = stored
    cli(*command(name, "now"))
    then, now = (read_lines(root / folder / name / "log.jsonl") for folder in ("whole", "now"))
    for key in (key for key in then[0] if key.startswith("loss")):
        assert [row[key] for row in now] == [row[key] for row in then], key
    assert weights_bytes(root / "now" / name) == weights_bytes(root / "whole" / name)


@pytest.mark.parametrize("stored", RELEASES[1:], indirect=True)
def test_a_model_and_logits_with_votes_go_through_the_gate(stored, cli, tmp_path, caplog):
    run = shutil.copytree(stored[0] / "whole/carry", tmp_path / "run")
    votes, saved = load_file(run / "logits.safetensors"), StoredResults.open(run)
    questions = np.repeat(votes["window_question"], np.diff(votes["window_offsets"]))
    inside = (votes["vote_shares"] * votes["vote_weights"][questions]).sum(axis=2)  # [tokens, translations]
    np.testing.assert_allclose(np.expm1(saved.logits.carried.evidence[:, :, 2].astype(float)) / 100, inside, atol=0.01)
    assert saved.judged().metrics["carried"] == read_json(run / "metrics.json")["carried"]
    assert (gated_spans(saved.logits, replace(saved.answers, xlrc_carry_floor=0)) != saved.logits.spans).any()
    assert "gates" not in json.loads(cli("tune", run, "--calibration_questions=0"))["answers"]
    assert "do not name their languages" in caplog.text

    again = SAMPLE / "dev.zh.json", f"--translations={DEV_TRANSLATIONS}", "--xlrc_carry_floor=0"
    cli("predict", run / "model", *again, "--output_dir", tmp_path / "again")
    tuned = json.loads(cli("tune", tmp_path / "again", "--model", run / "model", "--calibration_questions=0"))
    assert tuned["answers"]["gates"].keys() == {"en", "ja"}


def test_a_half_done_chain_ends_as_it_would_have(stored, cli, caplog):
    root, command = stored
    cli(*command("chain", "half"))
    assert "english is finished" in caplog.text
    assert "Resuming after step 2 of 4" in caplog.text
    if root.name.startswith("7e081ff"):  # whose XLRC had other gradients
        assert len(logged(root / "half/chain/chinese")) == 4
        assert logged(root / "half/chain/japanese")[:3] == pytest.approx(logged(root / "whole/chain/japanese")[:3])
        return
    for stage in ("japanese", "chinese"):  # the last had not begun
        assert_same_training(root / "half/chain" / stage, root / "whole/chain" / stage)


def test_its_run_yaml_trains_the_same_model_again(stored, cli, tmp_path):
    run = stored[0] / "whole/both"
    cli("train", "--config", run / "run.yaml", "--output_dir", tmp_path)
    assert_same_training(tmp_path, run)


def test_a_parallel_corpus_is_read(stored, cli, tmp_path):
    root, _ = stored
    translations = f"--translations=en={root}/corpus.json,ja={SAMPLE}/dev.ja.json"
    cli("predict", root / "whole/xlrc/model", SAMPLE / "dev.zh.json", translations, "--output_dir", tmp_path)
    assert_same_answers(tmp_path, root / "whole/xlrc")
