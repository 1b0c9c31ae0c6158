"""Agreement between ranks. It goes over the hosts' own connections, so it never waits for a GPU."""

import atexit
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from mrc_ds.system import devices, launchers, network
from mrc_ds.system.errors import Failure, UserError, first_line

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

DEFAULT_TIMEOUT = 1800
_PULSE_SECONDS = 0.25  # well under the shortest timeout, which is a second
# Both groups give up after the timeout. `values` carries what ranks share, and `pulse` the signs of life of busy ranks.
_groups: dict[str, Any] = {}
_variables: dict[str, str] = {}  # of the environment, which DeepSpeed and gloo read whenever an engine starts


def rank() -> int:
    return launchers.place().rank


def size() -> int:
    return launchers.place().size


def is_main() -> bool:
    return rank() == 0


def device() -> "torch.device":
    """This rank's card, or the CPU if there is none. Refuses to leave idle the cards that Slurm has granted."""
    import torch

    if devices.cpu_is_chosen():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if launchers.has_granted_gpus():
            raise _refusal(f"Slurm granted GPUs to this job, but {devices.why_no_cuda()}\n{devices.CURE}")
        return torch.device("cpu")
    visible, local_rank = torch.cuda.device_count(), launchers.place().local_rank
    if 1 < visible <= local_rank:
        raise _refusal(f"This node runs more ranks than the {visible} GPUs that they see. Start one rank per GPU.")
    index = local_rank if visible > 1 else 0  # a rank may see only its own card; `join` checks that it is its own
    if reason := devices.why_no_kernels(index):
        raise _refusal(f"{reason}\n{devices.CURE}")
    return torch.device("cuda", index)


def _refusal(message: str) -> Failure:
    """A mistake that may be this node's alone. Only rank 0 prints a UserError, so other ranks raise a plain Failure."""
    if is_main():
        return UserError(message)
    failure = Failure(f"rank {rank()} on {socket.gethostname()}: {message}")
    failure.status = UserError.status
    return failure


def join(timeout: int = DEFAULT_TIMEOUT) -> None:
    """Connects the ranks, once per process. A lone process gets a group of its own, as DeepSpeed needs one.

    A later call only sets the environment's variables again, since `fit` takes them away when it returns.
    """
    import torch
    import torch.distributed as dist

    if _groups:
        os.environ.update(_variables)
        return
    here, wait = device(), timedelta(seconds=timeout)
    os.environ["LOCAL_RANK"] = str(here.index if here.type == "cuda" else launchers.place().local_rank)
    if here.type == "cuda":
        torch.cuda.set_device(here)
    with _in_contact():
        if not dist.is_initialized():
            backend = "nccl" if here.type == "cuda" else "gloo"
            store = _open_to_signals(lambda: _meet(here, wait))
            dist.init_process_group(backend, store=store, rank=rank(), world_size=size(), timeout=wait)
            atexit.register(_leave)
            # DeepSpeed makes groups of its own, and gives them no timeout.
            dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = wait
        _groups.update({name: dist.new_group(backend="gloo", timeout=wait) for name in ("values", "pulse")})
    _variables.update({name: os.environ[name] for name in ("LOCAL_RANK", "GLOO_SOCKET_IFNAME") if name in os.environ})


def _open_to_signals(wait: Callable[[], T]) -> T:
    """Python handles signals only on its main thread, and only between calls. So a long call waits on another."""
    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(wait())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a pool's thread would hold up the exit after Ctrl-C
    return outcome.result()


def _leave() -> None:
    import torch.distributed as dist

    _groups.clear()
    if dist.is_initialized() and dist.get_backend() == "gloo":  # NCCL's shutdown can wait for a rank that has failed
        dist.destroy_process_group()


def _meet(here: "torch.device", wait: timedelta) -> Any:
    """Meets the other ranks at rank 0's store, which it returns, and settles what must be right before groups form."""
    import torch
    import torch.distributed as dist

    if size() == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        return dist.HashStore()
    host, port = launchers.rendezvous()
    address = network.address_of(host)
    store = _store(host, port, address, max(wait, timedelta(minutes=5)))  # a shared file system starts ranks unevenly
    card = str(torch.cuda.get_device_properties(here).uuid) if here.type == "cuda" else None
    # torchrun's store outlives a restart of the ranks.
    keys = [f"mrc-ds/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{other}" for other in range(size())]
    store.set(keys[rank()], json.dumps([address, card]))
    addresses, cards = zip(*map(json.loads, store.multi_get(keys)), strict=True)
    if card and cards.count(card) > 1:
        sharing = [other for other in range(size()) if cards[other] == card]
        store.set(f"{keys[rank()]}/knows", "")
        if is_main():  # the store ends with this rank, and a slower one would only learn that it had lost contact
            store.wait([f"{keys[other]}/knows" for other in sharing])
        listed = ", ".join(map(str, sharing))
        raise _refusal(f"The ranks {listed} see only one GPU between them. Start one rank per GPU.")
    # Left alone, gloo listens at the address of the host's name, which is often 127.0.1.1. On rank 0's own node the
    # name of rank 0 may lead there too, so that node goes by the address at which the other nodes have found it.
    reachable = next((found for found in (address, *addresses) if not network.is_loopback(found)), address)
    if interface := network.interface_toward(reachable):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return store


def _store(host: str, port: int, address: str, wait: timedelta) -> Any:
    """Ranks that all meet on the loopback address listen nowhere else."""
    import torch.distributed as dist

    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return next(dist.rendezvous("env://", timeout=wait))[0]
    one_node = os.environ.get("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE")) == str(size())
    local = network.is_loopback(address) and (host == "127.0.0.1" or one_node)
    listener = socket.create_server((host, port)).detach() if local and is_main() else None
    return dist.TCPStore(host, port, size(), is_main(), wait, master_listen_fd=listener)


def lost_contact(error: BaseException) -> Failure:
    return Failure(
        f"Rank {rank()} lost contact with another rank: {first_line(error)}\n"
        "Run the same command to go on from what was last saved."
    )


@contextmanager
def _in_contact() -> Iterator[None]:
    """Around calls that do nothing but talk to other ranks. gloo's errors have no class of their own."""
    try:
        yield
    except RuntimeError as error:
        if size() == 1:
            raise
        raise lost_contact(error) from None


def _largest(values: tuple[int, ...], group: str) -> list[int]:
    import torch
    import torch.distributed as dist

    tensor = torch.tensor(values, device="cpu")
    with _in_contact():
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_groups[group])
    return tensor.tolist()


def _anyone_busy(*, busy: bool) -> bool:
    """One beat of the pulse. Every rank takes part in each, so a rank that is stopped makes it time out."""
    return bool(_largest((int(busy),), "pulse")[0])


@contextmanager
def _showing_life() -> Iterator[None]:
    """While the block runs, a thread keeps telling the waiting ranks that this one is alive and busy."""
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(_PULSE_SECONDS):
            _anyone_busy(busy=True)

    with ThreadPoolExecutor(1, "pulse") as thread:
        beating = thread.submit(beat)
        try:
            yield
        finally:
            finished.set()
    beating.result()


def gather(value: T, *, may_take_long: bool = False) -> list[T]:
    """Every rank's value, on every rank. With `may_take_long`, it first waits out the ranks' work in `on_all`."""
    if size() == 1:
        return [value]
    import torch.distributed as dist

    while may_take_long and _anyone_busy(busy=False):
        pass
    values: list[Any] = [None] * size()
    with _in_contact():
        dist.all_gather_object(values, value, group=_groups["values"])
    return values


def largest(*values: int) -> list[int]:
    """The largest of each value over the ranks. Cheap enough for every step."""
    return list(values) if size() == 1 else _largest(values, "values")


def on_all(work: Callable[[], T], *, may_take_long: bool = True) -> list[T]:
    """Runs `work` on every rank and shares the results. If one rank fails with a message, all do.

    Work that `may_take_long` is waited for as long as its process is alive and running. Other work must end within
    the timeout: choose that for saving and other file work, where a long wait means a hung file system.
    """
    outcome: Any
    with _showing_life() if may_take_long and size() > 1 else nullcontext():
        try:
            outcome = work()
        except (Failure, OSError) as error:
            outcome = error
    outcomes = gather(outcome, may_take_long=may_take_long)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def on_main(work: Callable[[], T], *, may_take_long: bool = True) -> T:
    """Runs `work` on rank 0 while the others wait as in `on_all`, and gives every rank its result or its failure."""
    outcomes: list[Any] = on_all(lambda: work() if is_main() else None, may_take_long=may_take_long)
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
