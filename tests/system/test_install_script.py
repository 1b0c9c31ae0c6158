"""Which torch `scripts/install.sh` chooses. A mock nvidia-smi describes the machine, and a mock pip takes notes."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.files import ROOT

PYTHON = """#!/bin/bash
if [[ $* == "-m pip install --quiet "* ]]; then
    echo "${*:5}" >> pip.log
elif [[ $2 == "import torch" ]]; then
    [[ -n $HAS_TORCH ]]
elif [[ $2 == *torch.version.cuda* ]]; then
    echo $CUDA
elif [[ $2 == *"device='cuda'"* ]]; then
    [[ -n $CUDA ]]
fi
"""
NVIDIA_SMI = """#!/bin/bash
[[ -n $DRIVER ]] || { echo "NVIDIA-SMI has failed"; exit 9; }
for card in $CARDS; do
    case $1 in
    *=driver_version) echo $DRIVER ;;
    *=compute_cap) ((${DRIVER%%.*} >= 510)) && echo $card || { echo "not a valid field to query"; exit 2; } ;;
    *=name) echo "Card $card" ;;
    esac
done
"""
PYPI, CPU = "torch===2.13.0", "torch==2.13.0+cpu"
CU126, CU129 = (f"torch==2.13.0+{tag} --index-url https://download.pytorch.org/whl/{tag}" for tag in ("cu126", "cu129"))


def install(folder, programs=("nvidia-smi",), **env):
    """Gives the finished process and pip's arguments in each call."""
    (folder / "bin").mkdir()
    for tool in ("grep", "head", "paste", "sort", "tail", "tr", "uname"):
        (folder / "bin" / tool).symlink_to(shutil.which(tool))
    for name in ("python", *programs):
        (folder / "bin" / name).write_text({"python": PYTHON, "nvidia-smi": NVIDIA_SMI}.get(name, "#!/bin/sh"))
        (folder / "bin" / name).chmod(0o755)
    (folder / "pip.log").touch()
    command = [shutil.which("bash"), ROOT / "scripts/install.sh", folder, "mrc-ds"]
    done = subprocess.run(command, cwd=folder, env={"PATH": f"{folder}/bin", **env}, capture_output=True, text=True)
    return done, (folder / "pip.log").read_text().splitlines()


@pytest.mark.parametrize(
    ("driver", "cards", "torch"),
    [
        ("580.65.06", "9.0 9.0", PYPI),
        ("590.44", "7.5 12.0", PYPI),
        ("580.65.06", "7.0", CU126),
        ("580.65.06", "8.0 7.0", CU126),
        ("525.60.13", "8.9", CU126),
        ("575.57.08", "9.0", CU126),
        ("570.124.06", "10.0 8.0", CU129),
        ("", "", CPU),
    ],
)
def test_the_build_suits_the_driver_and_every_card(tmp_path, driver, cards, torch):
    done, calls = install(tmp_path, DRIVER=driver, CARDS=cards)
    assert (done.returncode, calls[:2]) == (0, [torch, "mrc-ds"]), done.stderr


@pytest.mark.parametrize(("driver", "cards"), [("470.256.02", "8.0"), ("580.65.06", "7.0 12.0")])
def test_a_machine_that_no_build_serves_is_told_so(tmp_path, driver, cards):
    done, calls = install(tmp_path, DRIVER=driver, CARDS=cards)
    assert (done.returncode, calls) == (2, [])
    assert f"the driver R{driver[:3]} with these cards: Card" in done.stderr


@pytest.mark.parametrize(
    ("programs", "env", "torch"),
    [
        ((), {}, CPU),
        (("sbatch",), {"CI": "true"}, CPU),
        (("sbatch",), {}, PYPI),
        (("sbatch",), {"TORCH_BUILD": "cu126", "HAS_TORCH": "1"}, CU126),
        ((), {"TORCH": "torch==2.12.0 --no-cache-dir"}, "torch==2.12.0 --no-cache-dir"),
    ],
)
def test_the_build_where_there_is_no_card_to_ask(tmp_path, programs, env, torch):
    done, calls = install(tmp_path, programs, **env)
    assert (done.returncode, calls[:2]) == (0, [torch, "mrc-ds"]), done.stderr
    assert "warning" not in done.stderr


@pytest.mark.parametrize(("cuda", "extra"), [("12.6", "12]"), ("13.0", "13]"), ("", "13] nvidia-cuda-nvrtc")])
def test_a_torch_that_is_there_is_kept_and_gets_its_bindings(tmp_path, cuda, extra):
    done, calls = install(tmp_path, HAS_TORCH="1", CUDA=cuda, DRIVER="580.65.06", CARDS="9.0")
    assert calls == ["mrc-ds", f"cuda-core[minimal-sysctk{extra}"]
    assert ("cannot use this machine's GPU" in done.stderr) == (not cuda)


def test_real_pip_replaces_another_build_with_pypis(tmp_path):
    """It is given the script's own words, and empty wheels in place of an index."""
    for version in ("2.13.0", "2.13.0+cpu"):
        with zipfile.ZipFile(tmp_path / f"torch-{version}-py3-none-any.whl", "w") as wheel:
            info = f"torch-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "".join(f"{info}/{name},,\n" for name in ("METADATA", "WHEEL", "RECORD")))
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-index", "-f", tmp_path]
    for build, version in (("cpu", "2.13.0+cpu"), ("pypi", "2.13.0")):
        (tmp_path / build).mkdir()
        wanted = install(tmp_path / build, TORCH_BUILD=build, HAS_TORCH="1")[1][0]
        subprocess.run([*pip, wanted], env={"PIP_CONFIG_FILE": os.devnull}, check=True)  # so no real torch is found
        assert [path.name for path in venv.glob("lib/*/site-packages/torch-*")] == [f"torch-{version}.dist-info"]


def test_make_sets_up_again_for_another_build(tmp_path):
    for name in ("setup.py", "scripts/install.sh", ".venv/.installed"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    make = ["make", "--dry-run", "--file", ROOT / "Makefile", "setup"]
    for env, installs in (({}, False), ({"TORCH_BUILD": "pypi"}, True)):
        planned = subprocess.check_output(make, cwd=tmp_path, env={"PATH": os.environ["PATH"], **env}, text=True)
        assert ("install.sh" in planned) == installs


@pytest.mark.full
@pytest.mark.parametrize(("cuda", "bindings"), [("12.6", "12.9.4"), ("13.0", "13.0.3")])
def test_cuda_core_imports_where_torch_had_brought_older_bindings(tmp_path, cuda, bindings):
    """Real pip and NVIDIA's real packages. Of torch, the script reads only the version."""
    python = tmp_path / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", f"cuda-bindings=={bindings}", "cuda-core"], check=True)
    (next(tmp_path.glob("lib/*/site-packages")) / "torch.py").write_text(f"class version: cuda = {cuda!r}")
    assert subprocess.run([python, "-c", "import cuda.core"], capture_output=True).returncode
    subprocess.run(["bash", ROOT / "scripts/install.sh", tmp_path, "cuda-core"], check=True)
    found = subprocess.check_output([python, "-c", "import cuda.core, cuda.bindings as b; print(b.__version__)"])
    assert found.decode()[:3] == cuda[:3]
