"""Agreement between ranks. It goes over the hosts' own connections, so it never waits for a GPU."""

import atexit
import ipaddress
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from mrc_ds.system import launchers
from mrc_ds.system.errors import Failure

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

DEFAULT_TIMEOUT = 1800
# The `short` group gives up after the timeout. The `long` one waits while a rank tokenizes, downloads or translates.
_groups: dict[str, Any] = {}


def rank() -> int:
    return launchers.place().rank


def size() -> int:
    return launchers.place().size


def is_main() -> bool:
    return rank() == 0


def device() -> "torch.device":
    import torch

    if not torch.cuda.is_available() or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    visible, local_rank = torch.cuda.device_count(), launchers.place().local_rank
    if 1 < visible <= local_rank:
        raise Failure(f"This node runs more ranks than its {visible} GPUs. Start one rank per GPU.")
    return torch.device("cuda", local_rank if visible > 1 else 0)  # a rank may see only its own card


def join(timeout: int = DEFAULT_TIMEOUT) -> None:
    """Connects the ranks, once per process. A lone process gets a group of its own, as DeepSpeed needs one."""
    import torch
    import torch.distributed as dist

    if _groups:
        return
    here, wait = device(), timedelta(seconds=timeout)
    os.environ["LOCAL_RANK"] = str(here.index if here.type == "cuda" else launchers.place().local_rank)
    if here.type == "cuda":
        torch.cuda.set_device(here)
    if not dist.is_initialized():
        backend = "nccl" if here.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=_store(wait), rank=rank(), world_size=size(), timeout=wait)
        atexit.register(_leave)
        # DeepSpeed makes groups of its own, and gives them no timeout.
        dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = wait
    _groups["short"] = dist.new_group(backend="gloo", timeout=wait)
    _groups["long"] = dist.new_group(backend="gloo", timeout=timedelta(days=7))


def _leave() -> None:
    import torch.distributed as dist

    _groups.clear()
    if dist.is_initialized() and dist.get_backend() == "gloo":  # NCCL's shutdown can wait for a rank that has failed
        dist.destroy_process_group()


def _store(wait: timedelta) -> Any:
    """The meeting point. Ranks that meet on the loopback address listen nowhere else."""
    import torch.distributed as dist

    address, port = launchers.rendezvous() if size() > 1 else ("127.0.0.1", 0)
    local = ipaddress.ip_address(socket.getaddrinfo(address, None)[0][4][0]).is_loopback
    one_node = os.environ.get("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE")) == str(size())
    local = local and (address == "127.0.0.1" or one_node)  # a host's own name may resolve to 127.0.1.1
    if local:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if size() == 1:
        return dist.HashStore()
    wait = max(wait, timedelta(minutes=5))  # ranks start unevenly on a shared file system
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return next(dist.rendezvous("env://", timeout=wait))[0]
    listener = socket.create_server((address, port)).detach() if local and is_main() else None
    return dist.TCPStore(address, port, size(), is_main(), wait, master_listen_fd=listener)


def gather(value: T, *, may_take_long: bool = False) -> list[T]:
    """Every rank's value, on every rank."""
    if size() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value, group=_groups["long" if may_take_long else "short"])
    return values


def largest(*values: int) -> list[int]:
    """The largest of each value over the ranks. Cheap enough for every step."""
    if size() == 1:
        return list(values)
    import torch
    import torch.distributed as dist

    tensor = torch.tensor(values)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_groups["short"])
    return tensor.tolist()


def on_all(work: Callable[[], T], *, may_take_long: bool = True) -> list[T]:
    """Runs `work` on every rank and shares the results. If one rank fails with a message, all do."""
    outcome: Any
    try:
        outcome = work()
    except (Failure, OSError) as error:
        outcome = error
    outcomes = gather(outcome, may_take_long=may_take_long)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def on_main(work: Callable[[], T]) -> T:
    """Runs `work` on rank 0 while the others wait, and gives every rank its result or its failure."""
    outcomes: list[Any] = on_all(lambda: work() if is_main() else None)
    result: T = outcomes[0]
    return result


@contextmanager
def held_by_main(context: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Rank 0 enters the context, such as a lock, for all ranks."""
    with ExitStack() as stack:
        on_main(lambda: stack.enter_context(context()))
        yield


def let_main_speak() -> None:
    """A launcher kills all ranks when one exits, so a failing rank gives rank 0 time to print the cause."""
    time.sleep(2 if _groups else 10)
