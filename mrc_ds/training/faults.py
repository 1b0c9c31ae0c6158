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
        lost = isinstance(error, torch.distributed.DistError) or re.search(r"gloo|Timed out waiting", str(error))
        if lost and ranks.size() > 1:
            raise Failure(
                f"Rank {ranks.rank()} lost contact with another rank: {first_line(error)}\n"
                "Run the same command to resume from the last checkpoint."
            ) from None
        raise
