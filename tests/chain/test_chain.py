import os
import re
import signal

import pytest

from mrc_ds.data import download
from mrc_ds.system.files import write_json
from mrc_ds.training.zero.engine import Engine
from tests.support.files import SAMPLE, logged, read_json, weights_bytes
from tests.support.serving import serving
from tests.support.translators import make_translator, trust_any_alignment

STAGES = ("english", "japanese", "chinese")


@pytest.fixture
def chain(tiny, tmp_path):
    return lambda folder: (
        "chain",
        "demo_chain",
        "--output_dir",
        tmp_path / folder,
        "--model_name_or_path",
        tiny,
        "--max_steps",
        3,
    )


def test_a_chain_stops_resumes_skips_and_reruns(chain, tmp_path, cli, caplog, monkeypatch):
    assert cli(*chain("whole"), "--dry_run").count("| train") == 3
    assert not (tmp_path / "whole").exists()
    table = cli(*chain("whole"))
    assert f"{read_json(tmp_path / 'whole/chinese/metrics.json')['f1']:.2f}" in table.splitlines()[-1]
    assert "added: xlrc.blocks.from_ja; dropped: nothing" in caplog.text

    step, calls = Engine.step, iter(range(1, 100))

    def signalled_in_the_second_stage(*arguments):
        if next(calls) == 5:
            os.kill(os.getpid(), signal.SIGUSR1)
        return step(*arguments)

    monkeypatch.setattr(Engine, "step", signalled_in_the_second_stage)
    cli(*chain("run"), status=128 + signal.SIGUSR1)
    states = [line.split("|")[2:4] for line in cli("status", tmp_path / "run").splitlines()[2:]]
    assert [" ".join("".join(cells).split()) for cells in states] == ["finished 3 / 3", "stopped 2 / 3", "waiting -"]
    assert "cannot run before japanese" in cli(*chain("run"), "--stage", "chinese", status=2)
    assert cli(*chain("run")) == table
    assert "english is finished, and is skipped" in caplog.text
    before = [weights_bytes(tmp_path / "run" / stage) for stage in STAGES]
    assert before == [weights_bytes(tmp_path / "whole" / stage) for stage in STAGES]

    changed = *chain("run"), "--japanese.seed", 7
    assert "--seed: was 42, is now 7" in cli(*changed, status=2)
    assert cli(*changed, "--dry_run").count("needs --rerun") == 2
    for _ in range(2):  # as a requeued job would
        cli(*changed, "--rerun")
    after = [weights_bytes(tmp_path / "run" / stage) for stage in STAGES]
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, False]
    (kept,) = (tmp_path / "run/superseded").iterdir()
    assert [weights_bytes(kept / stage) for stage in STAGES[1:]] == before[1:]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--chinese.train_file=nowhere.json", "nowhere.json does not exist, and no prepare step makes it"),
        (f"--chinese.validation_file={SAMPLE}/README.md", "neither valid JSON nor a table"),
        (f"--chinese.train_translations=en={SAMPLE}/dev.en.json,ja={SAMPLE}/train.ja.json", "shares no question id"),
        (f"--chinese.validation_translations=de={SAMPLE}/dev.en.json", "never trains on"),
        ("--chinese.max_seq_length=999", "at most 512 tokens"),
        ("--chinese.deepspeed=zero9", "neither a file"),
    ],
)
def test_the_last_stage_is_checked_before_the_first_trains(chain, tmp_path, cli, flag, message):
    error = cli(*chain("run"), flag, status=2)
    assert "stage chinese" in error
    assert message in error
    assert not (tmp_path / "run/english").exists()


def test_the_default_chain_fetches_on_a_login_node_and_translates_in_the_job(tiny, tmp_path, cli, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(download, "_FIRST_PAUSE", 0)
    monkeypatch.setattr(download, "CHECKSUMS", {})  # the mirror serves the sample under the publishers' names
    monkeypatch.setenv("MRC_TRANSLATOR", str(make_translator(tmp_path / "m2m", "m2m100")))
    monkeypatch.setenv("MRC_ALIGNER", str(tiny))
    trust_any_alignment(monkeypatch.setattr)
    command = "chain", "--model_name_or_path", tiny, "--max_steps", 1
    message = cli(*command, status=2)  # nothing listens at the mirror's address
    assert "first run on a login node: mrc-ds chain" in message
    assert message.rstrip().endswith("--max_steps=1 --fetch")
    assert "made for GPUs" in caplog.text

    with serving(lambda path: (200, (SAMPLE / f"dev.{'en' if 'squad' in path else 'zh'}.json").read_bytes())) as url:
        monkeypatch.setenv("MRC_MIRROR", url)
        cli(*command, "--fetch")
    assert len(list(tmp_path.glob("data/*/*.json"))) == 6  # only what the stages need, and no translation yet
    table = cli(*command)
    assert table.count("finished") == 3
    assert len(re.findall(r"[-+]\d+\.\d\d \([-+][\d.]+ to [-+][\d.]+\)", table)) == 2  # what the translations gave
    for stage in ("drcd", "cmrc"):
        assert logged(f"runs/xlrc_chain/{stage}", "loss_translation")[0] > 0
        assert read_json(f"runs/xlrc_chain/{stage}/metrics.json")["answers"]["gates"].keys() == {"en", "ja"}
    assert read_json(tmp_path / "data/cmrc2018/cmrc2018_dev.ja.json")["translation"]["target"] == "ja"
    assert read_json(tmp_path / "runs/xlrc_chain/cmrc/model/config.json")["mrc_ds"]["languages"] == ["en", "ja"]


def test_carried_labels_follow_their_source(tiny, tmp_path, cli, monkeypatch):
    def relabel(length):
        """Every answer becomes the start of its passage."""
        data = read_json(SAMPLE / "dev.zh.json")
        for paragraph in (paragraph for article in data["data"] for paragraph in article["paragraphs"]):
            for question in paragraph["qas"]:
                question["answers"] = [{"text": paragraph["context"][:length], "answer_start": 0}]
        write_json(tmp_path / "zh.json", data)

    monkeypatch.chdir(tmp_path)
    step = {"align": "zh.json", "translation": f"{SAMPLE}/dev.ja.json", "model": str(tiny), "min_confidence": 0}
    stage = {"name": "one", "train_file": "carried.json", "model_name_or_path": str(tiny), "max_steps": 2}
    write_json(tmp_path / "r.yaml", {"stages": [stage], "prepare": [step | {"output": "carried.json"}]})
    carried = tmp_path / "carried.json"
    relabel(2)
    cli("chain", "r.yaml")
    first, weights = carried.read_bytes(), weights_bytes(tmp_path / "runs/r/one")
    assert "align" not in cli("chain", "r.yaml", "--dry_run")

    relabel(30)
    assert "zh.json has changed since" in cli("chain", "r.yaml", "--dry_run")
    assert "carried.json, which is out of date" in cli("chain", "r.yaml", status=2)
    assert carried.read_bytes() == first
    cli("chain", "r.yaml", "--output_dir", "fresh")
    assert carried.read_bytes() != first
    cli("chain", "r.yaml", "--rerun")
    assert weights != weights_bytes(tmp_path / "runs/r/one") == weights_bytes(tmp_path / "fresh/one")

    corrected = read_json(carried)
    corrected["data"][0]["paragraphs"][0]["qas"][0]["question"] += "？"
    write_json(carried, corrected)
    relabel(2)
    assert "may hold edits of yours" in cli("chain", "r.yaml", "--output_dir", "third", status=2)
    assert read_json(carried) == corrected
