"""What `predict` leaves in its folder."""

import os
import shutil
from itertools import count

from mrc_ds.answering.reader import Reader
from mrc_ds.cli import main
from mrc_ds.runs.folder import ResultFolder
from tests.support.files import SAMPLE, write_lines

ROWS = [{"question": "桥有多长？", "context": "这座桥用花岗岩建成，全长120米。", "answer": "120米"}]


def results_in(folder):
    files = (file for name in "ab" for file in ResultFolder(folder / "eval" / name).result_files())
    return {
        (file.relative_to(folder), file.read_bytes())
        for file in files
        if file.exists() and file.suffix != ".safetensors"
    }


def test_wherever_it_is_stopped_it_leaves_the_results_of_one_model(trained, tmp_path, cli, monkeypatch):
    data = write_lines(tmp_path / "data.jsonl", ROWS)
    readers = {str(run / "model"): Reader.from_pretrained(run / "model") for run in (trained(), trained(head="span"))}
    monkeypatch.setattr(Reader, "from_pretrained", lambda name, **_: readers[name])
    old, new = (["predict", model, f"a={data},b={data}", "--output_dir"] for model in readers)
    cli(*old, tmp_path / "old")
    cli(*new, tmp_path / "new")
    whole = [results_in(tmp_path / name) for name in ("old", "new")]
    assert whole[0] != whole[1]

    # A kill leaves what is there at that moment, so the folder is looked at before each file is moved or deleted.
    out, looks = shutil.copytree(tmp_path / "old", tmp_path / "out"), count()

    def looking(change):
        def changed(*arguments, **options):
            next(looks)
            assert any(results_in(out) <= results for results in whole)
            return change(*arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, looking(getattr(os, name)))
        main([*new, str(out)])
    assert next(looks) > 20
    assert results_in(out) == whole[1]


def test_an_output_that_cannot_be_written_is_noticed_before_the_work(trained, tmp_path, cli, monkeypatch):
    monkeypatch.delattr(Reader, "from_pretrained")
    monkeypatch.delattr("mrc_ds.scoring.results.StoredResults.open")
    (tmp_path / "file").touch()
    for command in (
        ("predict", trained() / "model", SAMPLE / "dev.zh.json", "--output_dir"),
        ("tune", trained(), "--output_dir"),
        ("report", trained(), "--output"),
    ):
        assert "cannot be written" in cli(*command, tmp_path / "file/out", status=2)


def test_the_working_directory_is_a_folder_like_any_other(trained, tmp_path, cli, monkeypatch):
    for name, command in {
        "metrics.json": ("predict", trained() / "model", SAMPLE / "dev.zh.json"),
        "config.json": ("tune", trained()),
    }.items():
        (tmp_path / command[0]).mkdir()
        monkeypatch.chdir(tmp_path / command[0])
        cli(*command, "--output_dir", ".")
        assert name in os.listdir()
