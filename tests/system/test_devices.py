"""Cards that we do not have. Torch is made to give the answers that its source gives for each."""

import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from mrc_ds.cli.doctor import examine
from mrc_ds.system import devices, memory, ranks
from mrc_ds.system.cache import place_caches
from mrc_ds.system.errors import Failure, UserError
from mrc_ds.training.faults import explained
from mrc_ds.training.zero import backend
from tests.support.files import ROOT

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch):
    def set_up(capability=None, count=1, built=CUDA_13, **env):
        for name in ("DS_ACCELERATOR", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        for name, value in env.items():
            monkeypatch.setenv(name, str(value))
        major, minor = capability or (0, 0)
        card = SimpleNamespace(name="Card", major=major, minor=minor)
        answers = {"is_available": bool(capability), "device_count": count, "get_arch_list": built}
        for name, answer in (answers | {"get_device_properties": card, "device": nullcontext()}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)  # emulated
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        devices.why_no_kernels.cache_clear()

    yield set_up
    devices.why_no_kernels.cache_clear()


def test_granted_gpus_that_torch_cannot_use_are_refused_with_the_cause(machine, monkeypatch):
    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.cuda, "init", old_driver)
    for env in ({"SLURM_GPUS_ON_NODE": 0}, {"SLURM_GPUS_ON_NODE": 10, "DS_ACCELERATOR": "cpu"}):
        machine(**env)
        assert ranks.device().type == "cpu"
    machine()
    with pytest.raises(UserError, match=r"(?s)cannot start CUDA 13\.0: The NVIDIA driver .* too old.*cu126"):
        ranks.device()
    monkeypatch.setattr(backend, "deepspeed", ranks.device)
    rows, usable = examine()
    assert not usable
    assert "too old" in next(detail for subject, _, detail in rows if subject == "device")


@pytest.mark.parametrize(
    ("capability", "built", "usable"),
    [
        ((7, 0), CUDA_13, False),
        ((7, 0), CUDA_12, True),
        ((8, 9), CUDA_13, True),
        ((10, 0), CUDA_12, False),
        ((10, 3), ["sm_100a"], True),
        ((13, 0), CUDA_13, True),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_a_card_needs_kernels(machine, capability, built, usable):
    machine(capability, built=built)
    with nullcontext() if usable else pytest.raises(UserError, match="has no kernels for the Card, which is sm_"):
        assert ranks.device() == torch.device("cuda", 0)


def test_a_rank_beyond_the_cards_says_so_itself(machine, cli):
    machine((9, 0), count=2, RANK=1, LOCAL_RANK=1, WORLD_SIZE=3)
    assert ranks.device() == torch.device("cuda", 1)
    machine((9, 0), count=2, RANK=2, LOCAL_RANK=2)
    assert "more ranks than the 2 GPUs" in cli("chain", "xlrc_chain", status=2)


def test_emulated_bf16_is_neither_accepted_nor_advised(machine, monkeypatch):
    willing = SimpleNamespace(is_fp16_supported=lambda: True, is_bf16_supported=lambda: True)  # as DeepSpeed is
    monkeypatch.setattr(backend, "deepspeed", lambda: SimpleNamespace(get_accelerator=lambda: willing))
    machine((7, 5))
    with pytest.raises(UserError, match=r"This GPU has no bf16\. Use --precision fp16 or fp32"):
        backend.check_precision("bf16")
    assert devices.other_precisions(ranks.device(), "fp16") == ["fp32"]
    machine((8, 0))
    backend.check_precision("bf16")
    advice = [devices.other_precisions(ranks.device(), current) for current in ("fp16", "bf16", "fp32")]
    assert advice == [["bf16", "fp32"], ["fp32"], []]


def test_an_error_of_nccl_keeps_its_cause():
    lines = "NCCL error in: NCCLUtils.cpp:94, unhandled system error", "Last error:", "No space left in /dev/shm"
    with pytest.raises(Failure) as caught, explained():
        raise torch.distributed.DistBackendError("\n".join([*lines, "Exception raised from create", "frame #0: c10"]))
    assert "\n".join(lines) in str(caught.value)
    assert "frame #0" not in str(caught.value)


def test_each_rank_has_a_triton_cache_of_its_own_unless_the_user_has_placed_one(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MRC_CACHE": "/shared", "WORLD_SIZE": "2"})
    folders = set()
    for host, rank in (("a", "0"), ("a", "1"), ("b", "0")):  # each inherits the folder of the one before
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        os.environ["RANK"] = rank
        place_caches()
        folders.add(os.environ["TRITON_CACHE_DIR"])
    assert folders == {"/shared/triton/a-0", "/shared/triton/a-1", "/shared/triton/b-0"}
    os.environ["TRITON_CACHE_DIR"] = "/mine"
    place_caches()
    assert os.environ["TRITON_CACHE_DIR"] == "/mine"


@pytest.mark.parametrize(
    ("listing", "files", "limit"),
    [
        (
            "0::/job/step/task",
            {"job/memory.max": 7000, "job/step/memory.max": 8000, "job/step/task/memory.max": "max"},
            7000,
        ),
        ("5:cpu:/other\n4:memory:/job/step\n0::/", {"memory/job/memory.limit_in_bytes": 6000}, 6000),
        ("4:memory:/docker/1", {"memory/memory.limit_in_bytes": 5000}, 5000),  # a container sees its own as the top
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096, "other/memory.max": 1}, None),
    ],
)
def test_a_job_has_only_the_memory_that_its_cgroups_allow(tmp_path, listing, files, limit):
    for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.host_limit(tmp_path) == (limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def test_only_the_gpu_tests_see_a_card(tmp_path):
    (tmp_path / "test_seen.py").write_text(
        """
import os, pytest

def test_plain():
    pass

@pytest.mark.gpu
def test_on_a_card():
    pass

def pytest_collection_finish():
    print("collecting sees", repr(os.environ["CUDA_VISIBLE_DEVICES"]))
"""
    )
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "-p", "tests.conftest", "-p", "test_seen"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "0,1", "PYTHONPATH": f"{ROOT}:{tmp_path}"}
    for words, seen, selected in (([], "''", "test_plain"), (["-m", "gpu"], "'0,1'", "test_on_a_card")):
        listed = subprocess.check_output([*command, *words, "--collect-only", "-q", tmp_path], env=env, text=True)
        assert f"collecting sees {seen}" in listed
        assert [line.split("::")[1] for line in listed.splitlines() if "::" in line] == [selected]


def test_a_cpu_run_keeps_no_kernel_for_each_shape():
    """Those that oneDNN keeps lie scattered over the heap, which then grows with every step."""
    code = "import torch; from mrc_ds.system import memory; memory.reuse_freed_tensors()\n"
    code += "for _ in range(2): torch.nn.functional.gelu(torch.ones(9, 32))"
    told = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"ONEDNN_VERBOSE": "all"}, text=True)
    if "create:" not in told:
        pytest.skip("this build of torch does not use oneDNN")
    assert (told.count("create:cache_miss"), told.count("cache_hit")) == (2, 0)


@pytest.mark.parametrize(
    ("chosen", "spins"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")]
)
def test_our_commands_spin_only_briefly_unless_the_user_has_chosen(chosen, spins):
    code = "from mrc_ds.cli.dispatch import run_program; run_program(lambda _: __import__('torch'), [])"
    env = {name: value for name, value in os.environ.items() if name not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
    env |= chosen | {"OMP_DISPLAY_ENV": "verbose"}
    told = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True).stderr
    assert f"GOMP_SPINCOUNT = '{spins}'" in told
