"""Starts the real `deepspeed` launcher."""

import atexit
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.files import ROOT, as_flags

_SET_BY_LAUNCHER = re.compile(r"(LOCAL_|CROSS_)?(RANK|SIZE)|(LOCAL_)?WORLD_SIZE|MASTER_\w+")


def _ports():
    """Each of pytest's workers has a thousand of its own, below those that the kernel hands to any socket that asks.

    One of the kernel's might be taken by another test's ranks before our job has come to listen on it.
    """
    first = 10000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 20)
    for port in cycle(range(first, first + 1000)):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


_PORTS = _ports()


def free_ports(count):
    return list(islice(_PORTS, count))


def _launcher(ranks, words, port=None, env=None):
    """What `subprocess` needs to start so many CPU ranks, whatever the machine has."""
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_accelerators", ranks]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={port or free_ports(1)[0]}"]
    env = os.environ | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"} | (env or {})
    return {"args": [str(word) for word in (*launcher, *words)], "cwd": ROOT, "env": env}


def launch(ranks, *words, port=None, timeout=1500, env=None):
    """A launch of its own, which costs as much as twenty jobs of `run_jobs`."""
    return subprocess.run(
        **_launcher(ranks, words, port, env), capture_output=True, text=True, timeout=timeout, check=False
    )


class _Ranks:
    """Two ranks that the launcher starts once for all the tests of this process. They end when it does."""

    def __init__(self):
        self.scratch = tempfile.TemporaryDirectory(prefix="mrc-ranks-")
        self.log, self.env = Path(self.scratch.name, "log"), dict(os.environ)
        pipes = [Path(self.scratch.name, f"orders.{rank}") for rank in (0, 1)]
        for pipe in pipes:
            os.mkfifo(pipe)
        self.orders = [os.open(pipe, os.O_RDWR) for pipe in pipes]  # which does not wait for a reader
        words = "--module", "tests.support.driver", self.scratch.name
        with self.log.open("w") as log:
            self.process = subprocess.Popen(**_launcher(2, words), stdout=log, stderr=log)
        atexit.register(self.close)

    def run(self, folder, jobs, seconds):
        """The jobs see the environment as it is now, but each keeps its own rank."""
        changed = {name for name, _ in self.env.items() ^ os.environ.items()}
        env = {name: os.environ.get(name) for name in changed if not _SET_BY_LAUNCHER.fullmatch(name)}
        (folder / "jobs.json").write_text(json.dumps({"env": env, "jobs": jobs}, default=str))
        for pipe in self.orders:
            os.write(pipe, f"{folder}\n".encode())
        deadline = time.monotonic() + seconds
        while (folder / "jobs.json").exists():  # the ranks remove it when they are done
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            assert time.monotonic() < deadline, f"the jobs in {folder} did not end"
            time.sleep(0.05)

    def close(self):
        while self.orders:
            os.close(self.orders.pop())
        if self.process.poll() is None:  # the launcher passes on no signal, and a job may hang
            for process in (*psutil.Process(self.process.pid).children(recursive=True), self.process):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


_ranks = cache(_Ranks)


class Outcome(NamedTuple):
    statuses: list[int]  # by rank; negative for a signal
    log: str  # all ranks' standard error
    output: str
    seconds: float


def job(settings, *, ranks=2, before=(), **faults):
    """`mrc-ds train`. `before` and `faults` name functions of `driver.py`, with their arguments."""
    return {"words": ["train", *as_flags(settings)], "ranks": ranks, "before": before, "faults": faults}


def script(path, *words, ranks=2):
    """What `deepspeed PATH WORDS` runs."""
    return job({}, ranks=ranks) | {"script": path, "words": words}


def run_jobs(folder, jobs):
    """Runs the named jobs one after another, on ranks that have loaded the libraries already."""
    ports = free_ports(len(jobs))
    plan = [{**spec, "name": name, "port": port} for (name, spec), port in zip(jobs.items(), ports, strict=True)]
    try:
        _ranks().run(folder, plan, 1500 + 30 * len(jobs))
    except AssertionError:
        _ranks().close()
        _ranks.cache_clear()  # so that later tests get new ones
        raise
    outcomes = {}
    for name, spec in jobs.items():
        stems = [folder / f"{name}.{rank}" for rank in range(spec["ranks"])]
        ends = [json.loads(Path(f"{stem}.end").read_text()) for stem in stems]
        log, output = ("".join(Path(f"{stem}.{kind}").read_text() for stem in stems) for kind in ("err", "out"))
        outcomes[name] = Outcome([status for status, _ in ends], log, output, max(seconds for _, seconds in ends))
    return outcomes


def assert_finished(outcome):
    assert set(outcome.statuses) == {0}, outcome.log[-3000:]
