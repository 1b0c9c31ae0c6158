"""Faults of the machine, as messages with advice."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mrc_ds.system import ranks
from mrc_ds.system.errors import Failure, first_line

_WATCH_SECONDS = 1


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
            raise _nccl_failure(str(error).partition("Exception raised from")[0].strip()) from None
        lost = isinstance(error, torch.distributed.DistError) or re.search(r"gloo|Timed out waiting", str(error))
        if lost and ranks.size() > 1:
            raise ranks.lost_contact(error) from None
        raise


def _nccl_failure(cause: str) -> Failure:
    return Failure(
        f"NCCL failed on rank {ranks.rank()}: {cause}\n"
        "Run the same command to resume from the last checkpoint. If it fails again, NCCL_DEBUG=INFO says more."
    )


def nccl_backends() -> list[Any]:
    """Of every process group, as DeepSpeed makes its own."""
    groups = list(torch.distributed.distributed_c10d._world.pg_map.items())
    return [group._get_backend(torch.device("cuda")) for group, (name, _) in groups if "nccl" in name]


@contextmanager
def watching_nccl(record: Callable[[Failure], None] = lambda failure: None) -> Iterator[None]:
    """Ends the process with our message and status if an exchange between GPUs times out or breaks.

    No exception can say so: the main thread is then waiting for its card, and would wait for ever. Torch's watchdog
    notes the fault, and aborts the process a minute later. Within that minute, a thread of ours finds the note.
    """
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(_WATCH_SECONDS):
            if faults := {backend.get_error().name for backend in nccl_backends()} - {"SUCCESS"}:
                silent = "another rank has not answered within --ddp_timeout."
                failure = _nccl_failure(silent if "TIMEOUT" in faults else "the connection to another rank broke.")
                print(f"error: {failure}", file=sys.stderr, flush=True)
                record(failure)
                if not ranks.is_main():
                    ranks.let_main_speak()
                os._exit(failure.status)

    watcher = threading.Thread(target=watch, name="nccl-watcher", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
