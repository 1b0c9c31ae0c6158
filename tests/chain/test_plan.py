"""`chain --dry_run` tells the cost before anything is fetched, and a running chain tells the time left."""

import gzip
import math
import re
import subprocess
import sys

import pytest

from mrc_ds import Settings
from mrc_ds.chain import sizes
from mrc_ds.chain.recipe import load_recipe
from mrc_ds.data import download
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.data.windows.windower import Windower
from mrc_ds.system import progress
from mrc_ds.system.files import write_json
from mrc_ds.training.meter import Meter
from mrc_ds.translation.translator import Translator
from tests.support.files import ROOT, SAMPLE, logged, shared
from tests.support.hub import mock_hub
from tests.support.models import WORDPIECE, hub_tokenizer
from tests.support.translators import make_translator


def cells(text, first):
    """Of the table's row that begins so."""
    return next(
        [cell.strip() for cell in row.split("|")[2:-1]] for row in text.splitlines() if row.startswith(f"| {first} ")
    )


def test_the_default_chain_says_what_it_will_cost_and_fetches_nothing(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MRC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    text = cli("chain", "--dry_run", "--cmrc.max_steps=77", "--submit", "--sbatch=--partition=gpu")
    assert not list(tmp_path.iterdir())
    assert cells(text, "facebook/m2m100_418M") == ["translates", "~484 million", "~1.94GB"]
    assert cells(text, "google-bert/bert-base-multilingual-cased")[1:] == ["~178 million", "~720MB"]
    assert f"download {tmp_path}/data/cmrc2018/cmrc2018_train.json (~7.40MB)" in text
    assert [cells(text, stage)[4] for stage in ("squad", "cmrc")] == ["~15000", "77"]
    assert cells(text, "models")[:2] == [str(tmp_path / "hub"), "~2.66GB"]
    assert cells(text, "windows")[0] == str(tmp_path / "cache/windows")
    assert re.search(r"Host memory: ~[\d.]+GB for each GPU, as in `sbatch --mem-per-gpu=\d+G`", text)
    assert cells(text, "xlrc_form") == ["stable", "published", "squad, drcd, cmrc"]
    assert cells(text, "max_steps") == ["77", "-", "cmrc"]
    first, second, _ = (line for line in text.splitlines() if line.startswith("sbatch "))
    assert all(part in first for part in ("--partition=gpu", "xlrc_chain.sh", "--stage=squad", "--cmrc.max_steps=77"))
    assert "--dependency=afterok:JOB1" in second

    assert "It has the paper's settings." in cli("chain", "xlrc/7_three_stages", "--dry_run")
    assert cells(cli("chain", "esp/cmrc_bert_esp", "--dry_run", "--seed=1"), "seed") == ["1", "42", "cmrc"]
    assert "The paper has no stage student." in cli("chain", "xlrc_chain_student", "--dry_run")
    assert "for offload" in cli("chain", "--dry_run", "--deepspeed=zero2_offload")
    assert "--array=0,1,2" in cli("reproduce", "xlrc/1_baseline", "--dry_run", "--submit")
    assert not list(tmp_path.iterdir())


def test_every_shipped_recipe_has_known_sizes():
    for path in (path for path in (ROOT / "recipes").rglob("*.yaml") if path.parent.name != "common"):
        assert load_recipe(str(path), None, {}).stages[0].settings.model_name_or_path in sizes._KNOWN_MODELS
    for name in download.SETS:
        assert all(sizes.SetSize.of_public_file(path).questions for path in download.files_of(name, ROOT))


def test_another_model_is_sized_from_its_listing_and_then_from_the_cache(tiny, tmp_path, cli, monkeypatch):
    words = "chain", "demo_chain", "--model_name_or_path=team/reader", "--output_dir", tmp_path / "run"
    with mock_hub(monkeypatch, tmp_path / "hub", {"main": tiny}) as asked:
        listed = sizes.model_size("team/reader", None)
        assert not cells(cli(*words, "--dry_run"), "team/reader")[2].startswith("~")
        assert not asked
        cli(*words, "--fetch")
        assert listed.download == sum(file.stat().st_size for file in tmp_path.glob("hub/*/snapshots/*/*"))
        assert sizes.model_size("team/reader", None) == (pytest.approx(listed.weights, rel=0.2), 0, False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert cells(cli(*words, "--dry_run"), "team/reader")[1:] == ["unknown", "unknown"]


@pytest.mark.parametrize(
    "changes", [{}, {"max_seq_length": 160, "doc_step": 128}, {"doc_step": 128, "answer_windows_only": True}], ids=str
)
def test_the_estimates_are_near_the_windows_that_cmrc_really_gives(changes):
    path, settings = shared("data/cmrc2018/dev.json.gz"), Settings(**changes)
    examples = read_files([path], Use.TRAIN).examples
    windows = list(Windower(TextTokenizer.of(hub_tokenizer(WORDPIECE)), settings).cut(examples))
    windows = [window for window in windows if window.start or not settings.answer_windows_only]
    unseen = sizes.SetSize.of_public_file(ROOT / "cmrc2018/cmrc2018_dev.json")
    assert (unseen.questions, unseen.size) == (
        len(examples),
        pytest.approx(len(gzip.decompress(path.read_bytes())), rel=0.02),
    )
    for size in (unseen, sizes.SetSize.of(examples, 0)):
        estimate = size.windows(settings, answers_only=settings.answer_windows_only)
        assert estimate == pytest.approx((len(windows), sum(window.tokens for window in windows)), rel=0.15)


def test_the_pace_is_that_of_this_job_alone(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", iter([100, 130]).__next__)
    pace = progress.Pace(total=1000, done=400)
    assert [pace.seconds_left(400), pace.seconds_left(410)] == [None, 590 * 3]


def test_the_log_and_the_status_give_the_time_left(tiny, tmp_path, cli, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    step = {"translate": f"{SAMPLE}/dev.zh.json", "source": "zh", "target": "en", "output": "en.json", "batch_size": 8}
    stage = {"name": "one", "train_file": step["translate"], "train_translations": {"en": "en.json"}, "head": "xlrc"}
    stage |= {"model_name_or_path": str(tiny), "max_steps": 4, "logging_steps": 1}
    write_json(
        tmp_path / "r.yaml",
        {"stages": [stage], "prepare": [step | {"model": str(make_translator(tmp_path / "m2m", "m2m100"))}]},
    )
    seen = []

    def look_during(owner, name, number):
        """From another process, as only there does the lock show."""
        original, calls = getattr(owner, name), iter(range(1, 99))

        def watched(*arguments):
            if next(calls) == number:
                seen.append(subprocess.check_output([sys.executable, "-m", "mrc_ds", "status", "runs/r"], text=True))
            return original(*arguments)

        monkeypatch.setattr(owner, name, watched)

    look_during(Translator, "translate_batch", 3)
    look_during(Meter, "count", 3)
    finished = cli("chain", "r.yaml")
    translating, training = seen
    left = r"Translating zh to en: \d+ of \d+ characters, about \d+:\d\d:\d\d left\."
    assert re.search(rf"Making en.json, file 1 of 1\. {left}", translating)
    assert re.search(left, caplog.text)
    assert cells(training, "one") == [
        "running",
        "2 / 4",
        "-",
        "-",
        progress.as_clock(logged("runs/r/one", "seconds_left")[1]),
    ]
    assert re.search(r"Step 2 of 4: .*, about \d+:\d\d:\d\d left\.", caplog.text)
    assert "Making" not in training + finished
    assert cells(finished, "one")[-1] == "-"
    assert math.isclose(logged("runs/r/one", "seconds_left")[-1], 0)
