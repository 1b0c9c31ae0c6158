"""Memory between the stages of a job, and within the steps of a CPU run."""

import ctypes
import gc
import platform

from mrc_ds.system import ranks

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def release() -> None:
    """Gives back what the data's preparation or a finished model held."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reuse_freed_tensors() -> None:
    """Else glibc returns each large tensor to the kernel, and a CPU step spends much of its time in page faults.

    It lasts as long as the process, so only our own commands call it. With a GPU it does nothing.
    """
    if platform.libc_ver()[0] == "glibc" and ranks.device().type == "cpu":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
