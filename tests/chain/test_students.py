"""The ways to a student that ship: a recipe, a page of the manual, and a benchmark."""

import re
import shlex
import shutil
from dataclasses import replace

import pytest

from benchmarks import students
from mrc_ds import Reader, UserError
from mrc_ds.chain.preparation import plan_preparation
from mrc_ds.chain.recipe import load_recipe
from mrc_ds.data.formats.output import write_examples
from mrc_ds.data.reading.files import Use, read_files
from tests.support.files import (
    ROOT,
    SAMPLE,
    TRAIN_TRANSLATIONS,
    as_flags,
    logged,
    quick_settings,
    read_json,
    read_lines,
)


def test_a_stage_names_earlier_stages_as_its_teachers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe("xlrc_chain_student", "out", {"student.teacher": "drcd,cmrc,team/reader"})
    student = recipe.stage("student")
    assert student.settings.teacher == ("out/drcd/model", "out/cmrc/model", "team/reader")
    plan = plan_preparation(recipe, [student])
    assert set(plan.models) == {"team/reader", "facebook/m2m100_418M"}
    assert {path.name for path in plan.translations} == {"cmrc2018_train.en.json", "cmrc2018_train.ja.json"}
    for name in ("student", "cmrc"):
        with pytest.raises(UserError, match=f"stage cmrc: the stage {name} cannot be its teacher"):
            load_recipe("xlrc_chain_student", "out", {"cmrc.teacher": name})


def test_the_recipe_ends_in_a_student_of_half_the_layers_that_needs_no_translations(tiny, tmp_path, cli, caplog):
    own = {"train_file": SAMPLE / "train.zh.json", "validation_file": None, "validation_translations": None}
    own |= {"train_translations": TRAIN_TRANSLATIONS, "max_steps": 1, "max_train_samples": 6, "student.keep_layers": 1}
    chain = "chain", "xlrc_chain_student", "--output_dir", tmp_path, "--model_name_or_path", tiny, *as_flags(own)
    assert "stage student: --teacher: " in cli(*chain, "--student.teacher", tiny, status=2)
    assert not (tmp_path / "squad").exists()
    assert cli(*chain).count("finished") == 4
    assert f"The teacher {tmp_path}/cmrc/model: 6 of" in caplog.text
    assert "and has none" not in caplog.text
    teacher, student = (read_json(tmp_path / name / "model/config.json") for name in ("cmrc", "student"))
    assert [(c["num_hidden_layers"], c["mrc_ds"]["languages"]) for c in (teacher, student)] == [
        (2, ["en", "ja"]),
        (1, []),
    ]
    assert cli(*chain, "--dry_run").count("| skip") == 4


@pytest.mark.parametrize("last", ["compare", pytest.param("predict", marks=pytest.mark.full)])
def test_the_commands_of_the_page_on_few_labels(trained, tmp_path, cli, monkeypatch, caplog, last):
    """With a tiny reader in the public one's place. The export at the end is slow, so it is left to the full suite."""
    public = shutil.copytree(trained(head="span") / "model", tmp_path / "deepset/roberta-base-squad2")
    monkeypatch.chdir(tmp_path)
    train, dev = (read_files([SAMPLE / f"{name}.zh.json"], Use.TRAIN).examples for name in ("train", "dev"))
    sets = {"train": train[:8], "dev": dev, "questions": [replace(example, references=None) for example in train[8:20]]}
    for name, examples in sets.items():
        write_examples(tmp_path / f"{name}.csv", examples)
    page = (ROOT / "docs/few-labels.md").read_text().replace("\\\n", "").replace("--keep_layers 6", "--keep_layers 1")
    page = page.partition("## With labels")[2]  # tests/generation runs the recipe that comes before
    commands = [shlex.split(line) for line in re.findall("^    mrc-ds (.*)", page, re.MULTILINE)]
    caplog.clear()
    for words in commands[: 1 + max(n for n, words in enumerate(commands) if words[0] == last)]:
        cli(*words)
    assert "20 training questions give" in caplog.text
    assert min(logged(tmp_path / "runs/student", "loss_teacher")) > 0
    assert "few-labels.md" not in caplog.text
    assert read_json(tmp_path / "runs/student/metrics.json")["total"] == len(dev)
    assert len(Reader.from_pretrained(public).model.encoder.layers) == 2
    assert len(Reader.from_pretrained("runs/student/model").model.encoder.layers) == 1
    if last == "predict":
        assert read_json(tmp_path / "runs/fast/metrics.json")["total"] == len(dev)
        cli("train", *as_flags(quick_settings(public, tmp_path / "again", teacher="fast", max_steps=1)))
        assert min(logged(tmp_path / "again", "loss_teacher")) > 0  # an export can teach too


def test_a_bare_encoder_with_few_labels_is_pointed_to_that_page_once(tiny, tmp_path, cli, caplog):
    cli("train", *as_flags(quick_settings(tiny, tmp_path, max_steps=1, validation_file=None)))
    (line,) = [record.message for record in caplog.records if "few-labels.md" in record.message]
    assert '"With labels"' in line
    assert "## With labels" in (ROOT / re.search(r"docs/\S+\.md", line)[0]).read_text()


@pytest.mark.full
def test_the_benchmark_makes_its_table_without_a_leak_and_resumes(trained, tmp_path, capsys):
    words = [f"{trained()}/model", f"{SAMPLE}/train.zh.json", str(tmp_path), "--tokens=2000", "--batch_size", "16"]
    students.main([*words, "--seeds=1,2"])
    written = (tmp_path / "answers/int8/metrics.json").stat().st_mtime_ns
    students.main([*words, "--seeds=1,2"])
    assert (tmp_path / "answers/int8/metrics.json").stat().st_mtime_ns == written
    students.main([*words, "--seeds=1,2", "--speed"])
    train, test = ({row["context"] for row in read_lines(tmp_path / f"{name}.jsonl")} for name in ("train", "test"))
    assert train
    assert train.isdisjoint(test)
    report = (tmp_path / "table.md").read_text()
    assert f"/ {read_json(tmp_path / 'answers/taught-1/metrics.json')['f1']:.1f} " in report
    assert ("Combining 2 seeds" in report, "with both in int8" in report, "not measured" in report) == (
        True,
        True,
        False,
    )


@pytest.mark.full
def test_the_benchmark_takes_labels_away_and_trains_variants(trained, tmp_path):
    hidden = "--variant=hidden=--techniques benchmarks.hidden_states:HiddenStates"
    words = f"{trained(head='span')}/model", f"{SAMPLE}/train.zh.json", str(tmp_path), "--tokens=2000", "--labels=5"
    students.main([*words, "--without=int8", hidden, "--logging_steps=1"])
    unlabelled = read_files([tmp_path / "unlabelled.jsonl"], Use.PREDICT).examples
    assert {example.references for example in unlabelled} == {None}
    assert min(logged(tmp_path / "hidden", "loss_hidden")) > 0
    report = (tmp_path / "table.md").read_text()
    assert f"5 questions with labels, {len(unlabelled)} without" in report
    assert re.findall(r"- (\w+) gives", report) == ["Teaching", "hidden"]
