"""Which rank this process is, and where the ranks meet, under `deepspeed`, `torchrun` or `srun`."""

import os
import re
import socket
import subprocess
from typing import NamedTuple


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int


def place() -> Place:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return Place(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    if "SLURM_STEP_NUM_TASKS" in env:  # a batch script has SLURM_PROCID and SLURM_NTASKS too, but is no step
        return Place(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]))
    return Place(0, 1, 0)


def has_granted_gpus() -> bool:
    """Whether Slurm has given this job any GPU on this node."""
    env = os.environ
    return bool(env.get("SLURM_GPUS_ON_NODE", "").strip("0") or env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS"))


def rendezvous() -> tuple[str, int]:
    """The address and port of rank 0."""
    env = os.environ
    return env.get("MASTER_ADDR") or _first_slurm_node(), int(env.get("MASTER_PORT") or _slurm_port())


def _slurm_port() -> int:
    """Differs between jobs, steps and restarts, and lies below the ports that the kernel hands out."""
    job, step, restart = (int(os.environ.get(f"SLURM_{key}", "0")) for key in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    return 15000 + (job + 1009 * step + 4001 * restart) % 14000


def _first_slurm_node() -> str:
    if os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1":
        return "127.0.0.1"
    try:
        node = _scontrol("hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
        return socket.gethostbyname(re.findall(r"NodeAddr=(\S+)", _scontrol("node", node))[0])
    except (OSError, IndexError, subprocess.CalledProcessError):
        return os.environ["SLURM_LAUNCH_NODE_IPADDR"]  # a batch script runs on the job's first node


def _scontrol(*what: str) -> str:
    return subprocess.run(["scontrol", "show", *what], capture_output=True, text=True, check=True).stdout
