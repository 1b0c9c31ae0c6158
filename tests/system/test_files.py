"""The mechanism behind every output. `tests/cli/test_outputs.py` holds each command to it."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mrc_ds.runs.folder import ResultFolder
from mrc_ds.runs.ownership import check_results, writing_results
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import write_text, written_aside
from mrc_ds.system.outputs import Guard, is_sealed, new_folder, require_empty, write_sealed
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


def test_a_seal_shows_any_edit():
    write_sealed(card := Path("README.md"), "# A card\n")
    written = card.read_text()
    assert is_sealed(card) is True
    for edited in (written.replace("card", "cart"), written + "More.\n"):
        card.write_text(edited)
        assert is_sealed(card) is False
    card.write_text("# Mine\n")
    assert is_sealed(card) is None
    write_sealed(card, "# A card\n")
    assert [path.read_text() for path in Path().glob("README.earlier-*.md")] == ["# Mine\n"]


def test_results_that_are_edited_meanwhile_stay_and_so_do_the_new_ones():
    out = ResultFolder(Path("out"))
    with writing_results(out.path) as new:
        new.predictions.write_text("first")
        new.metrics.write_text("first")
    with writing_results(out.path, files=[out.skipped]) as new:
        new.skipped.write_text("first")
    check_results(out.path, Guard([]))
    with pytest.raises(UserError, match="edited since"), writing_results(out.path, Guard([])) as new:
        new.predictions.write_text("second")
        out.predictions.write_text("corrected")
    assert sorted(path.read_text() for path in out.path.rglob("predictions.json")) == ["corrected", "second"]
    with writing_results(out.path, Guard([], overwrite=True)) as new:
        new.predictions.write_text("third")
    assert [path.name for path in out.result_files() if path.exists()] == ["predictions.json"]
