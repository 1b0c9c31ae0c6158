"""The mechanism behind every output. `tests/cli/test_outputs.py` holds each command to it."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mrc_ds.runs.folder import ResultFolder
from mrc_ds.runs.ownership import Guard, is_ours
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import value_digest, write_text, written_aside
from mrc_ds.system.outputs import new_folder, require_empty
from tests.support.disks import largest_file


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(folder):
    return sorted(os.listdir(folder))


def make_model(path):
    path.mkdir()
    for name in ("config.json", "model.safetensors"):
        (path / name).write_text("ours")


def test_what_cannot_be_written_is_refused_and_nothing_is_left():
    Path("file").touch()
    Path("loop").symlink_to("loop")
    Path("astray").symlink_to("file/a")
    os.mkfifo("pipe")
    for path, cause in {
        "file/deep/a": "file is not a folder",
        "astray": "file is not a folder",
        "loop": "symbolic links",
        "pipe": "a device or a pipe",
        f"new/{'a' * 300}": "too long",
        "/proc/a": "cannot be written",
    }.items():
        with pytest.raises(UserError, match=cause):
            Guard([], overwrite=True).check([Path(path)])
    with pytest.raises(UserError, match="is a folder"):
        Guard([], overwrite=True).check_files([Path(".")])
    with largest_file(0), pytest.raises(OSError, match="File too large: 'new/a'"):
        Guard([]).check([Path("new/a")])
    Guard([]).check([Path("new/deep/a"), longest := Path("名" * 85)])
    assert names(".") == ["astray", "file", "loop", "pipe"]
    write_text(longest, "It fits.")


def test_a_file_is_written_through_its_link_and_stays_private():
    Path("link").symlink_to("elsewhere/a")
    write_text(Path("link"), "first")
    Path("link").chmod(0o600)
    with Guard([], overwrite=True).replacing(Path("link")) as aside:
        aside.write_text("second")
    assert Path("link").is_symlink() and names("elsewhere") == ["a"]
    assert Path("elsewhere/a").read_text() == "second" and Path("link").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("there_before", [False, True])
def test_a_new_folder_keeps_the_files_that_appear_in_it(there_before):
    Path("link").symlink_to("out")
    if there_before:
        Path("out").mkdir()
    require_empty(Path("link"))
    with new_folder(Path("link")) as aside:
        make_model(aside)
        write_text(Path("out/notes.txt"), "mine")
    assert Path("link").is_symlink() and names(".") == ["link", "out"]
    assert names("out") == ["config.json", "model.safetensors", "notes.txt"]


def test_a_name_that_is_taken_meanwhile_costs_neither_side_anything():
    with pytest.raises(UserError, match=r"out/config\.json appeared") as refusal, new_folder(Path("out")) as aside:
        make_model(aside)
        write_text(Path("out/config.json"), "mine")
    assert Path("out/config.json").read_text() == "mine"
    assert names(str(refusal.value).split()[-1].rstrip(".")) == ["config.json", "model.safetensors"]


def test_the_working_directory_can_be_the_new_folder_also_after_a_kill():
    killed = "import os, pathlib, mrc_ds.system.outputs as o\nwith o.new_folder(pathlib.Path()): os._exit(0)"
    subprocess.run([sys.executable, "-c", killed], check=True)
    assert names(".")
    require_empty(Path("."))
    with new_folder(Path(".")) as aside:
        make_model(aside)
    assert names(".") == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("library", ["safetensors", "tokenizers", "wrapped"])
def test_a_full_disk_is_one_kind_of_error_that_names_the_output(library):
    import safetensors.numpy
    import tokenizers

    def wrapped(path):
        try:
            Path(path).write_bytes(bytes(1000))
        except OSError as error:
            raise RuntimeError("The exporter failed.") from error

    write = {
        "safetensors": lambda path: safetensors.numpy.save_file({"a": np.zeros(1000)}, path),
        "tokenizers": tokenizers.Tokenizer(tokenizers.models.BPE()).save,
        "wrapped": wrapped,
    }[library]
    with largest_file(10), pytest.raises(OSError) as raised, written_aside(Path("out")) as aside:
        write(str(aside))
    assert (raised.value.errno, raised.value.filename, names(".")) == (errno.EFBIG, "out", [])


def test_a_file_is_ours_until_it_is_edited_wherever_its_folder_moves():
    Guard().write_text(Path("a/report.md"), "# Ours\n")
    Guard().write_text(Path("a/other.md"), "# Ours too\n")
    report = Path("a").rename("b") / "report.md"
    assert is_ours(report) and is_ours(Path("b/other.md"))
    report.write_text("# Mine\n")
    assert not is_ours(report)
    with pytest.raises(UserError, match="edited since"):
        Guard().check_files([report])


def test_a_kill_between_the_list_and_the_file_leaves_the_old_one_ours(monkeypatch):
    Guard().write_text(path := Path("t.csv"), "old")
    monkeypatch.setattr("mrc_ds.runs.ownership.put_in_place", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        Guard().write_text(path, "new")
    assert path.read_text() == "old" and is_ours(path)


def test_the_marks_of_earlier_releases_still_show_an_edit():
    corpus = {"format_version": 1, "data": ["a card"]}
    marked = {
        Path("report.html"): f"a card<!-- mrc-ds digest {value_digest('a card')} -->\n",
        Path("en.json"): json.dumps(corpus | {"digest": value_digest(corpus)}),
    }
    for path, text in marked.items():
        path.write_text(text)
        assert is_ours(path)
        path.write_text(text.replace("card", "cart"))
        assert not is_ours(path)


def test_results_that_are_edited_meanwhile_stay_and_so_do_the_new_ones():
    out = ResultFolder(Path("out"))
    with Guard().replacing(*out.result_files()) as new:
        new.with_name("predictions.json").write_text("first")
        new.with_name("metrics.json").write_text("first")
    Guard().write_text(out.skipped, "first")
    Guard().check_files(out.result_files())
    with pytest.raises(UserError, match="edited since"), Guard().replacing(*out.result_files()) as new:
        new.with_name("predictions.json").write_text("second")
        out.predictions.write_text("corrected")
    assert sorted(path.read_text() for path in out.path.rglob("predictions.json")) == ["corrected", "second"]
    with Guard(overwrite=True).replacing(*out.result_files()) as new:
        new.with_name("predictions.json").write_text("third")
    assert [path.name for path in out.result_files() if path.exists()] == ["predictions.json"]
