"""Starts the real `deepspeed` launcher."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tests.support.files import ROOT, as_flags


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def launch(ranks, *words, port=None, timeout=1500, env=None):
    """On CPU ranks, whatever the machine has."""
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_accelerators", ranks]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={port or free_ports(1)[0]}"]
    env = os.environ | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"} | (env or {})
    command = [str(word) for word in (*launcher, *words)]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=timeout, check=False)


class Outcome(NamedTuple):
    statuses: list[int]  # by rank; negative for a signal
    log: str  # all ranks' standard error
    output: str
    seconds: float


def job(settings, *, ranks=2, before=(), **faults):
    """`mrc-ds train`. `before` and `faults` name functions of `driver.py`, with their arguments."""
    return {"words": ["train", *as_flags(settings)], "ranks": ranks, "before": before, "faults": faults}


def run_jobs(folder, jobs):
    """Runs the named jobs one after another within one launch of two ranks, which saves a start-up for each."""
    port, *ports = free_ports(len(jobs) + 1)
    plan = [{**spec, "name": name, "port": own} for (name, spec), own in zip(jobs.items(), ports, strict=True)]
    (folder / "jobs.json").write_text(json.dumps(plan, default=str))
    done = launch(2, "--module", "tests.support.driver", folder, port=port, timeout=1500 + 30 * len(jobs))
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = {}
    for name, spec in jobs.items():
        stems = [folder / f"{name}.{rank}" for rank in range(spec["ranks"])]
        ends = [json.loads(Path(f"{stem}.end").read_text()) for stem in stems]
        log, output = ("".join(Path(f"{stem}.{kind}").read_text() for stem in stems) for kind in ("err", "out"))
        outcomes[name] = Outcome([status for status, _ in ends], log, output, max(seconds for _, seconds in ends))
    return outcomes


def assert_finished(outcome):
    assert set(outcome.statuses) == {0}, outcome.log[-3000:]
