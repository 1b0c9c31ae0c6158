"""How much memory a job may use, and giving it back between its stages and within the steps of a CPU run."""

import atexit
import ctypes
import gc
import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil

from mrc_ds.system import ranks

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def host_limit(root: Path = Path("/")) -> int:
    """In bytes: the machine's memory, or the least that a cgroup above this process allows, as under Slurm's --mem."""
    limits, listing = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 has a tree for each controller, and version 2 one tree for all.
        tree, name = (controllers, "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # a container shows only a part of the tree, and "max" is no limit
                limits.append(int((root / "sys/fs/cgroup" / tree / folder / name).read_text()))
    return int(min(limits))


def release() -> None:
    """Gives back what the data's preparation or a finished model held."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def collect_less_often() -> None:
    """Python looks through all the objects of torch and transformers again and again as they load, and as it exits.

    That is a quarter of a command's start. Young objects are collected as before, and `release` collects the rest.
    It lasts as long as the process, so only our own commands call it.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def reuse_freed_tensors() -> None:
    """Else glibc returns each large tensor to the kernel, and a CPU step spends much of its time in page faults.

    It lasts as long as the process, so only our own commands call it. With a GPU it does nothing.
    """
    if platform.libc_ver()[0] == "glibc" and ranks.device().type == "cpu":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        # oneDNN keeps a kernel for each shape that it meets, and every packed batch has a shape of its own. Those small
        # blocks would lie between the freed tensors and keep them from merging, so the heap would grow with each step.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0")
