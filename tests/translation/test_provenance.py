"""A corpus keeps its user's corrections, and knows when what it was made from has changed."""

import json
import shutil
from pathlib import Path

import pytest

from mrc_ds.translation.carried_labels import Labeller
from mrc_ds.translation.provenance import standing
from tests.support.files import read_json, write_lines
from tests.support.translators import make_translator

ROWS = [
    {"id": "a", "question": "桥有多长？", "context": "这座桥全长120米。", "answer": "120米"},
    {"id": "b", "question": "何时建成？", "context": "图书馆建于1987年。", "answer": "1987年"},
]
NEW = {"id": "c", "question": "在哪里？", "context": "它在河的西岸。", "answer": "西岸"}
DATA, CORPUS, LABELLED = Path("zh.jsonl"), Path("en.json"), Path("labelled.json")
TRANSLATE = "translate", DATA, "--source=zh", "--target=en", "--output", CORPUS
COMMANDS = {
    "model": ((*TRANSLATE, "--model=m2m"), CORPUS),
    "service": ((*TRANSLATE, "--import_texts=en.txt"), CORPUS),
    "align": (("align", DATA, CORPUS, "--model=tiny", "--min_confidence=0", "--output", LABELLED), LABELLED),
}


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    return make_translator(tmp_path_factory.mktemp("translator") / "m2m", "m2m100")


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch, translator, tiny, cli):
    """The aligner is random, so every passage has to count as like its translation."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MRC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("mrc_ds.translation.carried_labels.Alignment.likeness", lambda _: 1.0)
    Path("m2m").symlink_to(translator)
    Path("tiny").symlink_to(tiny)
    write_lines(DATA, ROWS)
    cli("translate", DATA, "--export_texts=zh.txt")
    Path("en.txt").write_text("It is 120 m long.\nHow long is it?\nIt was built in 1987.\nWhen was it built?\n")


def make(cli, name):
    if name == "align":
        make(cli, "service")
    words, output = COMMANDS[name]
    cli(*words)
    return words, output


def correct(path):
    stored = read_json(path)
    stored["data"][0]["paragraphs"][0]["qas"][0]["question"] = "Corrected?"
    path.write_text(json.dumps(stored), encoding="utf-8-sig")
    return path.read_bytes()


def as_an_earlier_release_wrote_it(path):
    stored = {key: value for key, value in read_json(path).items() if key not in ("digest", "inputs")}
    stored.get("translation", {}).pop("imported", None)
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize("name", COMMANDS)
def test_corrections_survive_the_next_run_on_any_machine(name, cli):
    words, output = make(cli, name)
    written, corrected = output.read_bytes(), correct(output)
    shutil.rmtree("cache", ignore_errors=True)
    cli(*words)
    write_lines(DATA, [ROWS[0] | {"id": "renamed"}, ROWS[1]])
    assert "was edited" in cli(*words, status=2)
    assert output.read_bytes() == corrected
    write_lines(DATA, ROWS)
    cli(*words, "--overwrite")
    assert output.read_bytes() == written


def test_a_correction_made_during_the_work_survives_and_so_does_the_work(cli, monkeypatch, caplog):
    words, output = make(cli, "align")
    write_lines(DATA, [ROWS[0] | {"answer": "这座桥"}, ROWS[1]])
    labels = Labeller.labels
    monkeypatch.setattr(Labeller, "labels", lambda *given: (correct(output), labels(*given))[1])
    assert "was edited" in cli(*words, status=2)
    output.rename("mine.json")
    cli(*words)
    assert "0 of 2 questions are left" in caplog.text


@pytest.mark.parametrize("name", COMMANDS)
def test_what_an_earlier_release_wrote_is_made_again_only_with_overwrite(name, cli):
    words, output = make(cli, name)
    as_an_earlier_release_wrote_it(output)
    corrected = correct(output)
    write_lines(DATA, [ROWS[0] | {"id": "renamed"}, ROWS[1]])
    assert "--overwrite" in cli(*words, status=2) and output.read_bytes() == corrected
    cli(*words, "--overwrite")
    assert b"Corrected" not in output.read_bytes()


def test_only_new_texts_are_translated_again(cli, caplog):
    words, output = make(cli, "model")
    write_lines(DATA, [*ROWS, NEW])
    cli(*words)
    assert "11 of 11 characters are left" in caplog.text
    cli(*words[:4], "--model=m2m", "--output=fresh.json")
    assert output.read_bytes() == Path("fresh.json").read_bytes()


@pytest.mark.parametrize("earlier", [False, True])
def test_an_output_is_stale_once_what_it_depends_on_has_changed(cli, earlier):
    make(cli, "align")
    for path in (CORPUS, LABELLED) if earlier else ():
        as_an_earlier_release_wrote_it(path)

    def stale():
        return [bool(found.stale) for found in (standing(CORPUS, [DATA]), standing(LABELLED, [DATA, CORPUS]))]

    assert stale() == [False, False]
    for rows, wanted in [
        ([dict(reversed(row.items())) for row in ROWS], [False, False]),
        ([ROWS[0] | {"answer": "这座桥"}, ROWS[1]], [False, True]),
        ([ROWS[0] | {"context": "那座桥全长120米。"}, ROWS[1]], [True, True]),
        (ROWS[1:], [False, True]),
        ([*ROWS, NEW], [not earlier] * 2),  # an earlier release's could have been made with --max_samples
    ]:
        write_lines(DATA, rows)
        assert stale() == wanted, rows
    write_lines(DATA, ROWS)
    correct(CORPUS)
    assert standing(CORPUS, [DATA]) == (None, True)
    assert "en.json has changed since" in standing(LABELLED, [DATA, CORPUS]).stale


def test_a_users_own_file_and_one_whose_original_is_gone_are_never_stale(cli):
    make(cli, "service")
    assert standing(CORPUS, [Path("gone.json")]) == (None, False)
    for own in ('{"data": []}', "[1]", "id,question,context\n"):
        CORPUS.write_text(own)
        assert standing(CORPUS, [DATA]) == (None, False)


def test_each_model_is_taken_at_its_revision(cli, monkeypatch):
    asked = []

    def download(name, revision, **_):
        asked.append((name, revision))
        return name.removeprefix("hub/")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    carrying = "--carry_answers", "--align_model=hub/tiny", "--align_model_revision=b", "--min_confidence=0"
    for revision in ("a", "a", "c"):
        cli(*TRANSLATE, "--model=hub/m2m", f"--model_revision={revision}", *carrying)
    cli(*COMMANDS["align"][0][:3], "--model=hub/tiny", "--model_revision=d", "--min_confidence=0", "--output=d.json")
    assert list(dict.fromkeys(asked)) == [("hub/m2m", "a"), ("hub/tiny", "b"), ("hub/m2m", "c"), ("hub/tiny", "d")]
    assert read_json("en.json.unlabelled.json")["translation"]["revision"] == "c"
