"""Faults of the machine, as messages with advice."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mrc_ds.system import ranks
from mrc_ds.system.errors import Failure, first_line


@contextmanager
def explained() -> Iterator[None]:
    """Gives advice for the faults of the machine."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise Failure(
                f"Out of memory: {first_line(error)}\n"
                "Lower --per_device_train_batch_size or --per_device_eval_batch_size, or add --gradient_checkpointing: "
                "the run then resumes and trains the same. In a new run, --deepspeed zero3 or zero3_offload saves more."
            ) from None
        if isinstance(error, torch.distributed.DistError) and "nccl" in str(error).lower():
            # NCCL gives the cause last, after a line that is much the same for every fault. C++ frames may follow.
            cause = str(error).partition("Exception raised from")[0].strip()
            raise Failure(
                f"NCCL failed on rank {ranks.rank()}: {cause}\n"
                "Run the same command to resume from the last checkpoint. If it fails again, NCCL_DEBUG=INFO says more."
            ) from None
        lost = isinstance(error, torch.distributed.DistError) or re.search(r"gloo|Timed out waiting", str(error))
        if lost and ranks.size() > 1:
            raise ranks.lost_contact(error) from None
        raise
