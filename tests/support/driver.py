"""What each rank of `run_jobs` runs. It loads the libraries once, and forks a process for each job.

A job is the real command, so its exit status and messages are real, and a job that kills itself ends only itself.
"""

import gc
import importlib
import json
import os
import pickle
import resource
import runpy
import shutil
import signal
import sys
import threading
import time
import traceback
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import cpuinfo
import deepspeed
import torch

from mrc_ds import cli
from mrc_ds.system import ranks
from mrc_ds.system.text import read_text
from mrc_ds.training import evaluation, trainer
from mrc_ds.training.speedups import verdicts
from mrc_ds.training.zero import backend
from mrc_ds.training.zero.engine import Engine
from tests.support.card.state import counts

# What a job would load only as it comes to need it.
LOADED_LATE = (
    "deepspeed.module_inject.auto_ep",
    "mrc_ds.chain.runner",
    "transformers.models.bert.modeling_bert",
    "transformers.models.bert.tokenization_bert",
    "transformers.optimization",
)


def _before_call(owner, name, number, action):
    original, calls = getattr(owner, name), iter(range(1, 10**9))

    def wrapped(*args, **kwargs):
        if next(calls) == number:
            action(*args)
        return original(*args, **kwargs)

    setattr(owner, name, wrapped)


def signal_in_step(step, signum, rank=None):
    if rank in (None, ranks.rank()):
        _before_call(Engine, "step", step, lambda *_: os.kill(os.getpid(), signum))


def signal_in_evaluation(signum):
    _before_call(evaluation, "read_logits", 1, lambda *_: os.kill(os.getpid(), signum))


def hang_in_step(step, rank, seconds):
    if rank == ranks.rank():
        _before_call(Engine, "step", step, lambda *_: time.sleep(seconds))


def nccl_times_out_in_step(step):
    """As on a card: the step waits for ever, and torch's watchdog notes the timeout in one of DeepSpeed's groups."""

    def wait(*_):
        nccl = SimpleNamespace(get_error=lambda: torch._C._distributed_c10d.ErrorType.TIMEOUT)
        group = type("Group", (), {"_get_backend": lambda self, device: nccl})()
        torch.distributed.distributed_c10d._world.pg_map[group] = ("nccl", None)
        time.sleep(60)
        os.abort()

    _before_call(Engine, "step", step, wait)


def compiler_fails(rank):
    """The other rank's layers are traced, and then run as they are."""
    from functorch.compile import make_boxed_func
    from torch._inductor import compile_fx

    def lower(graph, *_, **__):
        if ranks.rank() == rank:
            raise OSError("Stale file handle")
        return make_boxed_func(graph.forward)

    torch._functorch.config.enable_autograd_cache = False
    compile_fx.compile_fx_forward = compile_fx.compile_fx_backward = lower


def fast_paths_are(by_path):
    """On the stand-in card, as in `{"graphs": "wrong"}`. With no faults, this only makes its trial repeatable."""
    from tests.support.card import faults

    faults.give(by_path)


def any_alignment_is_trusted():
    from tests.support.translators import trust_any_alignment

    trust_any_alignment()


def as_a_long_job():
    """So that even a job of a few steps has a trial."""
    verdicts._long_job.set(True)


def verdicts_in(folder):
    """Each rank has a cache of its own, as on nodes that share none."""
    verdicts.cache_root = lambda: Path(f"{folder}.{ranks.rank()}")


def kill_in_save(number):
    """Once the weights of that save are on the disk, and before the optimizer's state is."""
    engine = deepspeed.DeepSpeedEngine
    _before_call(engine, "_save_zero_checkpoint", number, lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def kill_in_teachers_pass(turn):
    """Rank 0, when it is about to store the parts that the ranks have read in that turn."""
    from mrc_ds.system.journal import Journal

    _before_call(Journal, "add", turn, lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def kill_after(seconds):
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))
    timer.daemon = True
    timer.start()


def kill_in_phase(phase, call, seconds):
    """So many seconds after that phase has begun for the `call`-th time."""
    begins = {
        "preparation": (trainer, "load_sets"),
        "steps": (Engine, "step"),
        "checkpoint": (Engine, "save"),
        "final save": (Engine, "weights"),
    }
    _before_call(*begins[phase], call, lambda *_: kill_after(seconds))


def disk_fills_at_save(number):
    """The kernel then refuses to let any file grow past a megabyte, as it would on a full disk."""
    _before_call(Engine, "save", number, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)))


def allow_fp16():
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


def poison(first, last):
    """The loss of those steps is infinite, on rank 0 alone."""
    step, count = Engine.step, iter(range(1, 10**9))

    def poisoned(self, batches, windows):
        if first <= next(count) <= last and ranks.is_main():
            batches = [batch._replace(weights=batch.weights * float("inf")) for batch in batches]
        return step(self, batches, windows)

    Engine.step = poisoned


def report_shards(path):
    """Records the most parameter elements that this rank holds while it loads, and the number in the model."""
    sharding, held = trainer.sharding, {"placed": 0, "peak": 0, "total": 0}

    def watched(*args):
        shard = sharding(*args)

        def place(module):
            own = list(module.parameters(recurse=False))
            whole = sum(parameter.numel() for parameter in own)
            held["peak"], held["total"] = max(held["peak"], held["placed"] + whole), held["total"] + whole
            shard(module)
            held["placed"] += sum(parameter.numel() + parameter.ds_tensor.numel() for parameter in own)
            Path(f"{path}.{ranks.rank()}").write_text(json.dumps(held))

        return place

    trainer.sharding = watched


def on_terminal(path):
    sys.stderr = os.fdopen(os.open(path, os.O_WRONLY | os.O_NOCTTY), "w", buffering=1)


def copy(source, target):
    shutil.copytree(source, target)


def flip_a_byte(folder, pattern):
    path = sorted(Path(folder).glob(pattern))[-1]
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)


def _run(spec, stem, env):
    for stream, kind in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{stem}.{kind}", os.O_WRONLY | os.O_CREAT), stream)
    for name, value in env.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(":"))  # as a new process would
    os.environ.update(WORLD_SIZE=str(spec["ranks"]), MASTER_PORT=str(spec["port"]))
    if spec["card"]:
        os.environ["MRC_TEST_CARD"] = str(spec["card"])
    status = 0
    try:
        for fault, arguments in spec["faults"].items():
            globals()[fault](*arguments)
        if "script" in spec:
            sys.argv = [spec["script"], *sys.argv[1:-1], *spec["words"]]  # with the launcher's --local_rank
            runpy.run_path(spec["script"], run_name="__main__")
        elif "call" in spec:
            function, arguments = pickle.loads(Path(spec["call"]).read_bytes())
            Path(spec["call"]).write_bytes(pickle.dumps(function(*arguments)))
        else:
            cli.main(spec["words"])
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
        status = 99
    Path(f"{stem}.counts").write_text(json.dumps(counts))
    sys.stdout.flush()
    os._exit(status)


def _meet(place):
    Path(f"{place}.{ranks.rank()}.ready").touch()
    while not Path(f"{place}.{1 - ranks.rank()}.ready").exists():
        time.sleep(0.02)


def _run_all(folder):
    plan = json.loads((folder / "jobs.json").read_text())
    for spec in plan["jobs"]:
        stem = folder / f"{spec['name']}.{ranks.rank()}"
        for action, *arguments in spec["before"] if ranks.is_main() else ():
            globals()[action](*arguments)
        _meet(folder / spec["name"])
        if ranks.rank() < spec["ranks"]:
            start = time.monotonic()
            if not (child := os.fork()):
                _run(spec, stem, plan["env"])
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            Path(f"{stem}.end").write_text(json.dumps([status, time.monotonic() - start]))
    (folder / f"busy.{ranks.rank()}").unlink()


def main():
    backend.load_deepspeed()
    for name in LOADED_LATE:
        importlib.import_module(name)
    read_text(Path(__file__))  # so that the tables of encodings are loaded
    cpuinfo.get_cpu_info = cache(cpuinfo.get_cpu_info)  # it takes a second, and each job with offload asks twice
    cpuinfo.get_cpu_info()
    gc.freeze()
    with Path(sys.argv[-1], f"orders.{ranks.rank()}").open() as orders:
        for line in orders:
            _run_all(Path(line.removesuffix("\n")))


if __name__ == "__main__":
    main()
