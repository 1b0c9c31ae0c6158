"""Two ranks, of which the second stops answering. The first must end with our message and status."""

import sys
import time

import torch

from mrc_ds.system import ranks
from mrc_ds.system.errors import Failure
from mrc_ds.training.faults import explained, watching_nccl

TIMEOUT = 15


def main() -> None:
    ranks.join(TIMEOUT)
    value = torch.ones(1, device=ranks.device())
    torch.distributed.all_reduce(value)  # NCCL connects in the first exchange
    value.item()
    if not ranks.is_main():
        time.sleep(20 * TIMEOUT)
    try:
        with explained(), watching_nccl():
            torch.distributed.all_reduce(value)
            value.item()
    except Failure as failure:  # gloo raises it itself
        sys.exit(f"error: {failure}")


if __name__ == "__main__":
    main()
