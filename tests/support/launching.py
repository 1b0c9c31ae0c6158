"""Starts the real `deepspeed` launcher, on CPU ranks or on the stand-in card."""

import atexit
import json
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.files import ROOT, as_flags, read_json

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


def environment(card=None):
    """For a process that sees no card, whatever the machine has, or else that generation of the stand-in."""
    env = os.environ | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    if not card:
        return env
    paths = [ROOT / "tests/support/card/startup", ROOT, *filter(None, env.get("PYTHONPATH", "").split(":"))]
    env = {name: value for name, value in env.items() if name not in ("DS_ACCELERATOR", "CUDA_VISIBLE_DEVICES")}
    return env | {"MRC_TEST_CARD": str(card), "PYTHONPATH": ":".join(map(str, paths))}


def _launcher(ranks, words, card):
    """What `subprocess` needs to start so many ranks."""
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_accelerators", ranks]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={free_ports(1)[0]}"]
    return {"args": [str(word) for word in (*launcher, *words)], "cwd": ROOT, "env": environment(card)}


def launch(ranks, *words, card=None):
    """A launch of its own, which costs as much as twenty jobs of `run_jobs`."""
    return subprocess.run(**_launcher(ranks, words, card), capture_output=True, text=True, timeout=1500, check=False)


class _Ranks:
    """Two ranks that the launcher starts once for all the tests of this process. They end when it does."""

    def __init__(self, on_card):
        self.scratch = tempfile.TemporaryDirectory(prefix="mrc-ranks-")
        self.log, self.env = Path(self.scratch.name, "log"), dict(os.environ)
        pipes = [Path(self.scratch.name, f"orders.{rank}") for rank in (0, 1)]
        for pipe in pipes:
            os.mkfifo(pipe)
        self.orders = [os.open(pipe, os.O_RDWR) for pipe in pipes]  # which does not wait for a reader
        words = "--module", "tests.support.driver", self.scratch.name
        with self.log.open("w") as log:
            self.process = subprocess.Popen(**_launcher(2, words, 80 if on_card else None), stdout=log, stderr=log)
        atexit.register(self.close)

    def run(self, folder, jobs, seconds):
        """The jobs see the environment as it is now, but each keeps its own rank."""
        changed = {name for name, _ in self.env.items() ^ os.environ.items()}
        env = {name: os.environ.get(name) for name in changed if not _SET_BY_LAUNCHER.fullmatch(name)}
        (folder / "jobs.json").write_text(json.dumps({"env": env, "jobs": jobs}, default=str))
        for rank, pipe in enumerate(self.orders):
            (folder / f"busy.{rank}").touch()
            os.write(pipe, f"{folder}\n".encode())
        deadline = time.monotonic() + seconds
        while any(folder.glob("busy.?")):  # each rank removes its own when it is done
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


_started = {}  # by whether they have the card


class Outcome(NamedTuple):
    statuses: list[int]  # by rank; negative for a signal
    log: str  # all ranks' standard error
    output: str
    seconds: float
    counts: list[Counter]  # by rank: the stand-in card's waits, graphs, replays and calls of each kernel


def job(settings, *, ranks=2, card=None, before=(), **faults):
    """`mrc-ds train`. `before` and `faults` name functions of `driver.py`, with their arguments.

    With `card`, such as 75 for a T4 or 80 for an A100, it runs on the stand-in.
    """
    return {"words": ["train", *as_flags(settings)], "ranks": ranks, "card": card, "before": before, "faults": faults}


def command(*words, **options):
    """Any other command of `mrc-ds`."""
    return job({}, **options) | {"words": words}


def script(path, *words, ranks=2):
    """What `deepspeed PATH WORDS` runs."""
    return command(*words, ranks=ranks) | {"script": path}


def run_jobs(folder, jobs):
    """Runs the named jobs one after another, on ranks that have loaded the libraries already."""
    (on_card,) = {bool(spec["card"]) for spec in jobs.values()}
    ports = free_ports(len(jobs))
    plan = [{**spec, "name": name, "port": port} for (name, spec), port in zip(jobs.items(), ports, strict=True)]
    if on_card not in _started:
        _started[on_card] = _Ranks(on_card)
    try:
        _started[on_card].run(folder, plan, 1500 + 30 * len(jobs))
    except AssertionError:
        _started.pop(on_card).close()  # so that later tests get new ones
        raise
    return {name: _outcome([folder / f"{name}.{rank}" for rank in range(jobs[name]["ranks"])]) for name in jobs}


def _outcome(stems):
    statuses, seconds = zip(*(json.loads(Path(f"{stem}.end").read_text()) for stem in stems), strict=True)
    log, output = ("".join(Path(f"{stem}.{kind}").read_text() for stem in stems) for kind in ("err", "out"))
    counted = filter(Path.exists, (Path(f"{stem}.counts") for stem in stems))
    return Outcome(list(statuses), log, output, max(seconds), [Counter(read_json(path)) for path in counted])


def run_job(spec):
    with tempfile.TemporaryDirectory() as folder:
        return run_jobs(Path(folder), {"job": spec})["job"]


def assert_finished(outcome):
    assert set(outcome.statuses) == {0}, outcome.log[-3000:]


def train_on_card(settings, *, ranks=1, card=80, **faults):
    """A run on the stand-in, which must finish. It is in fp32 unless the settings say otherwise."""
    outcome = run_job(job({"precision": "fp32"} | settings, ranks=ranks, card=card, **faults))
    assert_finished(outcome)
    return outcome


def on_card(function, *arguments, card=80, **faults):
    """Calls a function of a test's module in a process that has the stand-in, and returns its result."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps((function, arguments)))
        assert_finished(run_job(command(ranks=1, card=card, **faults) | {"call": file.name}))
        return pickle.loads(Path(file.name).read_bytes())
