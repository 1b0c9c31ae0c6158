"""Earlier releases, taken from git and run as they were."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support.files import ROOT, logged

RELEASES = ("7e081ff", "7c08c0d", "62f13b2")


def unpack(release, root, folders=("mrc_ds", "ds_configs", "recipes", "docs")):
    archive = subprocess.check_output(["git", "archive", release, *folders], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", root], input=archive, check=True)


def run_release(root, *, whole=(), half=()):
    """Runs commands with the code that is unpacked in `root`. Those in `half` are stopped by a signal on the way."""
    done = subprocess.run(
        [sys.executable, "-P", ROOT / "tests/support/release_driver.py", json.dumps({"whole": whole, "half": half})],
        cwd=root,
        env=os.environ | {"PYTHONPATH": str(root)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]


def assert_same_training(found, wanted):
    assert logged(found) == pytest.approx(logged(wanted), abs=1e-6)
    ours, theirs = (load_file(run / "model/model.safetensors") for run in (found, wanted))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
