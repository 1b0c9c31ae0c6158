"""Real ranks in trouble: `python -m tests.support.rank_scenes SCENE...` prints how each rank of each scene ended.

Torch is imported once, and a process is forked for each rank.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import torch
import torch.distributed

from mrc_ds.system import ranks
from mrc_ds.system.errors import Failure
from tests.support.launching import free_ports

TIMEOUT = 3
_processes = multiprocessing.get_context("fork")


def _stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def _after(seconds, action):
    time.sleep(seconds)
    return action()


def slow_work():
    ranks.join(TIMEOUT)
    uneven = ranks.on_all(lambda: _after(0.3 * ranks.rank(), ranks.rank))
    return [uneven, ranks.on_main(lambda: _after(TIMEOUT + 2, lambda: "cut")), ranks.largest(ranks.rank())]


def stopped_worker():
    ranks.join(TIMEOUT)
    ranks.on_main(lambda: _after(1, _stop))


def stopped_waiter():
    ranks.join(TIMEOUT)
    ranks.on_all(lambda: time.sleep(1) if ranks.rank() else _stop())


def stuck_save():
    ranks.join(TIMEOUT)
    ranks.on_main(signal.pause, may_take_long=False)


def shared_card():
    """Torch is made to report one card, the same for all ranks."""
    card = SimpleNamespace(uuid="GPU-1", major=9, minor=0)
    answers = {"is_available": True, "device_count": 1, "set_device": None, "get_device_properties": card}
    for name, answer in (answers | {"get_arch_list": ["sm_90"]}).items():
        setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    ranks.join(TIMEOUT)


def _sh(line):
    subprocess.run(line, shell=True, check=True)


def two_nodes():
    """Rank 0 is on one node and the others on another. As on Debian, each node's own name leads to 127.0.1.1."""
    node = min(ranks.rank(), 1)
    _enter(f"/run/netns/node{node}")
    with tempfile.NamedTemporaryFile("w") as hosts:
        print(f"127.0.0.1 localhost\n127.0.1.1 node{node}\n10.0.0.{2 - node} node{1 - node}", file=hosts, flush=True)
        _sh(f"mount --bind {hosts.name} /etc/hosts")
    socket.sethostname(f"node{node}")
    os.environ["MASTER_ADDR"] = "node0"
    ranks.join(10)
    return ranks.gather(os.environ.get("GLOO_SOCKET_IFNAME"))


def _enter(network):
    """Joins that network namespace, with a host name and mounts of this process's own."""
    libc, new_mounts, new_name = ctypes.CDLL(None), 0x20000, 0x4000000
    with open(network) as handle:
        assert libc.setns(handle.fileno(), 0) == libc.unshare(new_mounts | new_name) == 0


def _wire_two_nodes():
    """Each node also has an interface that comes first and leads nowhere."""
    assert os.getpid() == 1, "This changes mounts and networks, so it runs only in namespaces of its own."
    _sh("mount -t tmpfs none /run")
    for node in (0, 1):
        ip = f"ip -n node{node}"
        _sh(f"ip netns add node{node} && {ip} link set lo up && {ip} link add name bridge0 type veth peer name end0")
        _sh(f"{ip} address add 172.17.0.1/16 dev bridge0 && {ip} link set bridge0 up && {ip} link set end0 up")
    _sh("ip -n node0 link add name fast0 type veth peer name fast1 netns node1")
    for node in (0, 1):
        ip = f"ip -n node{node}"
        _sh(f"{ip} address add 10.0.0.{node + 1}/24 dev fast{node} && {ip} link set fast{node} up")


def _play(scene, rank, port, pipe):
    os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for name in ("GLOO_SOCKET_IFNAME", "DS_ACCELERATOR", "CUDA_VISIBLE_DEVICES"):
        os.environ.pop(name, None)
    if scene != "shared_card":
        os.environ["DS_ACCELERATOR"] = "cpu"
    try:
        pipe.send([0, globals()[scene]()])
    except Failure as failure:
        pipe.send([failure.status, str(failure)])
    signal.pause()  # so that no rank learns of another's fate from a closed connection


def main(scenes):
    """A scene is `NAME`, or `NAME:RANK` if that rank will never end."""
    if "two_nodes" in scenes:
        _wire_two_nodes()
    awaited, started = [], []
    for words, port in zip(scenes, free_ports(len(scenes)), strict=True):
        scene, _, lost = words.partition(":")
        for rank in range(3):
            ours, theirs = _processes.Pipe()
            started.append(_processes.Process(target=_play, args=(scene, rank, port, theirs)))
            started[-1].start()
            theirs.close()
            awaited += [(scene, ours)] * (str(rank) != lost)
    ends, deadline = {}, time.monotonic() + 90
    try:
        for scene, pipe in awaited:
            ends.setdefault(scene, []).append(pipe.recv() if pipe.poll(deadline - time.monotonic()) else "hangs")
    finally:
        for process in started:
            process.kill()
    print(json.dumps(ends))


if __name__ == "__main__":
    main(sys.argv[1:])
