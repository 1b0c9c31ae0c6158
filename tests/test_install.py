"""The package as a user installs it, in another environment and outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support.files import ROOT


def run(*command, cwd, **env):
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, env=os.environ | env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def _not_source(folder, names):
    source = {"mrc_ds", "ds_configs", "recipes", "slurm", "sweeps", "setup.py", "pyproject.toml", "README.md"}
    return set(names) - source if folder == str(ROOT) else {"__pycache__"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(ROOT, folder / "source", ignore=_not_source)
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, source, cwd=folder)
    return next(folder.glob("*.whl"))


def check_installation(venv, folder, tiny):
    command = venv / "bin/mrc-ds"
    assert run(venv / "bin/python", "-c", "import mrc_ds; print(mrc_ds.__file__)", cwd=folder).startswith(str(venv))
    # No compiler is on this PATH, and ZeRO needs none.
    (folder / "path").mkdir()
    for tool in ("which", "uname", "file"):
        if found := shutil.which(tool):
            (folder / "path" / tool).symlink_to(found)
    flags = "--model_name_or_path", tiny, "--max_steps=3", "--deepspeed=zero2"
    shown = run(
        command, "demo", *flags, cwd=folder, PATH=str(folder / "path"), TORCH_EXTENSIONS_DIR=str(folder / "builds")
    )
    assert "| ja " in shown
    assert not (folder / "builds").exists()
    assert "cmrc2018_train.json" in run(command, "chain", "esp/cmrc_bert_esp", "--dry_run", cwd=folder)
    run(command, "init", "mine", cwd=folder)
    for shipped in ("slurm", "recipes", "ds_configs", "sweeps"):
        ours, theirs = (
            {p.relative_to(top): p.read_bytes() for p in (top / shipped).rglob("*.*")}
            for top in (ROOT, folder / "mine")
        )
        assert ours == theirs


def test_the_wheel_has_every_file_and_works(wheel, tiny, tmp_path):
    """For speed, this environment borrows the dependencies of the present one."""
    ours = {str(path.relative_to(ROOT)) for path in (ROOT / "mrc_ds").rglob("*.*") if "__pycache__" not in path.parts}
    assert ours <= set(zipfile.ZipFile(wheel).namelist())
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv", cwd=tmp_path)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        tmp_path / "venv/bin/python",
        "install",
        "--no-deps",
        wheel,
        cwd=tmp_path,
    )
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    check_installation(tmp_path / "venv", tmp_path, tiny)


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_environment(wheel, tiny, tmp_path, source):
    package = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    run("bash", ROOT / "scripts/install.sh", tmp_path / "venv", package, cwd=tmp_path, PYTHON=sys.executable)
    check_installation(tmp_path / "venv", tmp_path, tiny)
    shutil.rmtree(tmp_path / "venv")
