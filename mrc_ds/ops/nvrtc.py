"""Builds `segment_mean.cu` with NVRTC and launches it on torch's tensors and stream.

The build takes under a second and stays in memory, so it needs no CUDA toolkit, and ranks share no file to race for.
"""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

SOURCE = Path(__file__).with_name("segment_mean.cu")
BLOCK = (32, 4)  # LANES and WARPS of the source
C_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat", torch.float32: "float"}
KERNELS = [
    f"segment_mean_{direction}<{name}, {pack}>"
    for direction in ("forward", "backward")
    for dtype, name in C_TYPES.items()
    for pack in (1, 16 // dtype.itemsize)
]


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, int]
    pointers: tuple[int, int, int]
    sizes: tuple[int, int, int]  # rows, segments, packs in a row


def plan(direction: str, source: Tensor, offsets: Tensor, target: Tensor) -> Launch:
    """Chooses the kernel and its grid for contiguous tensors."""
    width, segments, wide = source.shape[1], offsets.shape[0] - 1, 16 // source.dtype.itemsize
    pack = wide if width % wide == 0 and source.data_ptr() % 16 == 0 and target.data_ptr() % 16 == 0 else 1
    rows, blocks = (source.shape[0], segments) if direction == "forward" else (target.shape[0], segments + 2)
    return Launch(
        f"segment_mean_{direction}<{C_TYPES[source.dtype]}, {pack}>",
        (blocks, -(-(width // pack) // BLOCK[0])),
        (source.data_ptr(), offsets.data_ptr(), target.data_ptr()),
        (rows, segments, width // pack),
    )


@cache
def build(architecture: str) -> Any:
    """Machine code for an architecture such as `sm_90`. Building needs no GPU."""
    from cuda.core import Program, ProgramOptions

    program = Program(SOURCE.read_text(), "c++", ProgramOptions(arch=architecture, std="c++17"))
    return program.compile("cubin", name_expressions=KERNELS)


@cache
def _kernel(index: int, name: str) -> Any:
    major, minor = torch.cuda.get_device_capability(index)
    return build(f"sm_{major}{minor}").get_kernel(name)


def run(launch: Launch, device: torch.device) -> None:
    import cuda.core

    with torch.cuda.device(device):
        cuda.core.Device(device.index).set_current()  # autograd's thread may have no context yet
        stream = cuda.core.Stream.from_handle(torch.cuda.current_stream(device).cuda_stream)
        config = cuda.core.LaunchConfig(grid=launch.grid, block=BLOCK)
        kernel = _kernel(device.index, launch.kernel)
        cuda.core.launch(stream, config, kernel, *launch.pointers, *map(np.int64, launch.sizes))
