"""A run keeps out a checkpoint's code and a name's Markdown, and leaves its caller's environment and links alone."""

import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from markdown_it import MarkdownIt

from mrc_ds import Settings, UserError, fit
from mrc_ds.modeling.writer import write_model_card
from mrc_ds.runs.folder import RunFolder
from mrc_ds.system.files import file_digest
from mrc_ds.training.checkpoints.store import Checkpoint
from mrc_ds.training.plan import resolve, spec_for
from mrc_ds.training.zero.files import refuse_code
from tests.support.files import ROOT, quick_settings, weights_bytes

MODEL_STATES = "mp_rank_00_model_states.pt"


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.fixture
def stopped(trained, tmp_path):
    """A run that has a checkpoint and no model yet, its settings, and the checkpoint."""
    run = RunFolder(shutil.copytree(trained(keep_checkpoints=True), tmp_path / "run"))
    shutil.rmtree(run.model)
    run.write_status(replace(run.read_status(), state="stopped"))
    settings = Settings(**run.read_settings() | {"output_dir": str(run.path)})
    return run, settings, Checkpoint.read(run.checkpoints / "step-6")


def reseal(checkpoint):
    checkpoint.files = {name: file_digest(checkpoint.path / name) for name in checkpoint.files}
    checkpoint.write()


@pytest.mark.parametrize(
    ("name", "ranks", "save"),
    [
        (MODEL_STATES, 1, torch.save),
        (MODEL_STATES, 2, torch.save),  # which has to be converted first
        ("copy/mp_rank_0.bak", 2, torch.save),  # which state.json does not list, and the converter finds all the same
        (MODEL_STATES, 1, lambda value, file: torch.save(value, file, pickle_protocol=4)),
        (MODEL_STATES, 1, lambda value, file: file.write_bytes(pickle.dumps(value))),
    ],
)
def test_resuming_runs_no_code_from_a_checkpoint(stopped, tmp_path, name, ranks, save):
    run, settings, checkpoint = stopped
    (checkpoint.path / name).parent.mkdir(exist_ok=True)
    save({"module": Touches(tmp_path / "touched")}, checkpoint.path / name)
    checkpoint.ranks = ranks
    reseal(checkpoint)
    with pytest.raises(UserError, match=f"(?s){name} .*--trust_remote_code"):
        fit(settings)
    assert not (tmp_path / "touched").exists()
    assert Checkpoint.read(checkpoint.path) == checkpoint
    assert run.read_status().state == "stopped"


def test_a_trusted_checkpoint_resumes_and_a_users_notes_are_no_pickles(stopped, trained, tmp_path):
    run, settings, checkpoint = stopped
    for name in ("notes.txt", f"._{MODEL_STATES}"):
        (checkpoint.path / name).write_text("mine")
    file = checkpoint.path / MODEL_STATES
    torch.save(torch.load(file, weights_only=False) | {"extra": Touches(tmp_path / "touched")}, file)
    reseal(checkpoint)
    with pytest.raises(UserError, match=r"would call _?io\.open"):
        fit(settings)
    fit(replace(settings, trust_remote_code=True))
    assert (tmp_path / "touched").exists()
    assert weights_bytes(run.path) == weights_bytes(trained(keep_checkpoints=True))


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("a`[b](c)`.json", "a`[b](c)`.json"),
        ("``<img src=x>```", "``<img src=x>```"),
        ("a\n\n# b\r- c\u2028|*d*\\", r"a\n\n# b\r- c\u2028|*d*" + "\\"),
        ("判决书_1_.json", "判决书_1_.json"),
    ],
)
def test_a_name_stays_quoted_in_the_model_card(tmp_path, name, shown):
    (tmp_path / name / name).mkdir(parents=True)
    settings = Settings(model_name_or_path=str(tmp_path / name / name), train_file=(name,), output_dir="run")
    scores = {name: {"metric": "cmrc", "total": 1, "exact_match": 0, "f1": 0}}
    write_model_card(tmp_path, spec_for(resolve(settings), None), settings, scores)
    body = (tmp_path / "README.md").read_text().split("---\n", 2)[2]
    blocks = MarkdownIt("commonmark").enable("table").parse(body)
    parts = [part for block in blocks for part in block.children or ()]
    assert {part.type for part in parts} == {"text", "code_inline"}
    quoted = [part.content for part in parts if part.type == "code_inline"]
    assert (quoted.count(shown), quoted.count(f"{shown}/{shown}")) == (2, 1)
    assert sum(block.type == "heading_open" for block in blocks) == 2


def test_fit_leaves_its_callers_environment_as_it_was(tiny, tmp_path, monkeypatch):
    for name in ("LOCAL_RANK", "GLOO_SOCKET_IFNAME", "DS_ACCELERATOR", "TRANSFORMERS_VERBOSITY"):
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)
    for zero in ("zero1", "zero3"):  # a later call needs the variables again
        fit(Settings(**quick_settings(tiny, tmp_path / zero, deepspeed=zero, max_steps=1, validation_file=None)))
        assert dict(os.environ) == before
    with pytest.raises(UserError, match="absent"):
        fit(Settings(**quick_settings(tiny, tmp_path / "failed", train_file="absent.json")))
    assert dict(os.environ) == before


def test_importing_fit_sets_no_variable():
    code = "import os; before = dict(os.environ); from mrc_ds import fit; assert dict(os.environ) == before"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env={"PATH": os.environ["PATH"]}, check=True)


def test_checkpoints_go_through_a_link_which_stays(tiny, tmp_path):
    link = tmp_path / "run/checkpoints"
    link.parent.mkdir()
    link.symlink_to(tmp_path / "scratch/not-made-yet")
    fit(Settings(**quick_settings(tiny, link.parent, max_steps=2, save_steps=1, validation_file=None)))
    assert link.is_symlink()
    assert list(link.iterdir()) == []


def test_getattr_may_look_up_a_member_of_an_enum_and_nothing_else(tmp_path):
    class Lookup:
        def __init__(self, *arguments):
            self.arguments = arguments

        def __reduce__(self):
            return getattr, self.arguments

    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum

    file = tmp_path / "states.pt"
    torch.save({"stage": Lookup(ZeroStageEnum, "gradients"), "weights": torch.ones(2)}, file)
    refuse_code([file])
    for owner, name in ((ZeroStageEnum, "__init__"), (LossScaler, "__init__"), (torch.ones(2), "__class__")):
        torch.save([Lookup(ZeroStageEnum, "gradients"), Lookup(owner, name)], file)
        with pytest.raises(UserError, match=r"would call builtins\.getattr"):
            refuse_code([file])
