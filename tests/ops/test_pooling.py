import ctypes
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from mrc_ds.ops import checks, nvrtc, pooling
from mrc_ds.ops.checks import OFFSETS, ROWS
from mrc_ds.ops.pooling import segment_mean
from tests.support.files import lacking


@pytest.fixture(scope="module")
def on_the_host(tmp_path_factory):
    """The kernels' own source, built for this CPU."""
    if not shutil.which("g++"):
        lacking("needs g++")
    library = tmp_path_factory.mktemp("host") / "kernels.so"
    kernels = "-DKERNELS=" + " ".join(f"OFFER({name})" for name in nvrtc.KERNELS)
    source = Path(__file__).with_name("host_cuda.cpp")
    subprocess.run(
        ["g++", "-O1", "-w", "-shared", "-fPIC", kernels, f"-I{nvrtc.SOURCE.parent}", source, "-o", library], check=True
    )
    launch = ctypes.CDLL(str(library)).launch
    return lambda plan, _: launch(
        plan.kernel.encode(), *plan.grid, *nvrtc.BLOCK, (ctypes.c_longlong * 6)(*plan.pointers, *plan.sizes)
    )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(nvrtc, "run", request.getfixturevalue("on_the_host"))
    return torch.device(request.param, 0 if request.param == "cuda" else None)


@pytest.mark.parametrize(("width", "shift"), checks.POOLING_CASES)
@pytest.mark.parametrize("dtype", list(nvrtc.C_TYPES))
def test_the_kernels_equal_their_twins(device, dtype, width, shift):
    checks.pooling_equals_twin(device, dtype, width, shift)
    tokens = torch.empty(ROWS * width + shift, dtype=dtype, device=device)[shift:].view(ROWS, width)
    plan = nvrtc.plan("forward", tokens, torch.tensor(OFFSETS), tokens.new_empty(len(OFFSETS) - 1, width))
    assert plan.kernel.endswith(f"{16 // dtype.itemsize}>") == (width % 8 == 0 and not shift)


def test_the_twins_are_the_mean_and_its_gradient():
    tokens, offsets = torch.randn(ROWS, 3).double().requires_grad_(), torch.tensor(OFFSETS, dtype=torch.int32)
    wanted = torch.stack([tokens[a:b].sum(0) / max(b - a, 1) for a, b in pairwise(OFFSETS)])
    found = segment_mean(tokens, offsets)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(means.sin().sum(), tokens) for means in (found, wanted)))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_nvrtc_compiles_every_kernel(architecture):
    built = nvrtc.build(architecture)
    assert built.code.startswith(b"\x7fELF")
    assert sorted(built.symbol_mapping) == sorted(nvrtc.KERNELS)


def test_the_machine_code_has_wide_loads_and_no_atomics():
    from cuda.bindings import nvrtc as compiler  # cuda.core gives PTX only where there is a driver

    for direction, access in (("forward", b"ld.global.nc.v"), ("backward", b"st.global.v")):
        _, program = compiler.nvrtcCreateProgram(nvrtc.SOURCE.read_bytes(), b"kernels.cu", 0, [], [])
        compiler.nvrtcAddNameExpression(program, f"segment_mean_{direction}<Half, 8>".encode())
        compiler.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=compute_80"])
        compiler.nvrtcGetPTX(program, ptx := bytearray(compiler.nvrtcGetPTXSize(program)[1]))
        assert access + b"4" in ptx or access + b"2.b64" in ptx
        assert b"atom." not in ptx
        assert b".local" not in ptx  # nothing spills from the registers


def test_torch_compile_sees_through_the_operator():
    tokens, offsets = torch.randn(20, 8, requires_grad=True), torch.tensor([0, 7, 20], dtype=torch.int32)
    torch.library.opcheck(torch.ops.mrc_ds.segment_mean.default, (tokens, offsets))
    compiled = torch.compile(lambda x: segment_mean(x.sin(), offsets).sum(), fullgraph=True, backend="aot_eager")
    (grad,) = torch.autograd.grad(compiled(tokens), tokens)
    torch.testing.assert_close(grad[0], tokens[0].cos() / 7)


def test_kernels_that_cannot_be_built_give_one_warning(caplog):
    class Card:  # stands for a GPU on which the first use fails
        type = "cuda"

    card = Card()
    assert pooling.why_no_kernels(card) == pooling.why_no_kernels(card) is not None
    assert caplog.text.count("The CUDA pooling kernels cannot be used (TypeError") == 1


@pytest.mark.gpu
def test_the_operator_uses_the_kernels_on_the_current_stream_and_in_a_graph():
    checks.pooling_replays(torch.device("cuda", 0))


@pytest.mark.gpu
def test_indices_past_32_bits():
    checks.pooling_past_32_bits(torch.device("cuda", 0))
