"""Which fast paths a run takes: by its flags, and under `--speedups auto` by the verdict of a trial on its card."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mrc_ds import encoders, heads, modeling, ops
from mrc_ds.data import buckets
from mrc_ds.settings.groups import TrainingSettings
from mrc_ds.system import ranks, signals
from mrc_ds.system.cache import cache_root
from mrc_ds.system.code import code_files, source_digests
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import file_digest, read_stored_json, value_digest, write_json
from mrc_ds.training import objective, techniques
from mrc_ds.training.speedups import fast_paths, graphs
from mrc_ds.training.speedups.fast_paths import NAMES, SELF_CHECKING, FastPath
from mrc_ds.training.speedups.trial import Finding, Trial, run_trial

log = logging.getLogger(__name__)

SPEEDUPS_FORMAT = 1
SHORT_JOB = 500  # passes a rank. A job with fewer left starts no trial
ATTEMPTS = 2  # a path that crashed, did not fit or lacked time is tried once more, by the next job
_FLAGS: dict[FastPath, str] = {"graphs": "cuda_graphs", "compile": "torch_compile"}
_OUTCOMES = {
    "slow": "no faster",
    "wrong": "wrong",
    "too large": "too large for the card",
    "crashed": "crashed",
    "late": "did not finish in time",
    "untried": "not tried",
}
_long_job = ContextVar("long_job", default=False)


@contextmanager
def as_for_a_long_job() -> Iterator[None]:
    """For a benchmark, whose few steps stand for many."""
    token = _long_job.set(True)
    try:
        yield
    finally:
        _long_job.reset(token)


@dataclass(frozen=True)
class Job:
    shape: dict[str, Any]  # all of the model and its passes that bears on a verdict
    users_classes: Sequence[str]  # heads and techniques, as package.module:Class
    passes_left: int
    resumes: bool
    record: Path  # in the run's folder
    trial: Callable[[tuple[FastPath, ...], tuple[FastPath, ...]], Trial]  # from the paths to try, and those passed


class Verdict(NamedTuple):
    source: str
    findings: list[Finding]
    wants_more_time: bool = False  # its trial ran out of time, and the next long job will go on with it


class Choice(NamedTuple):
    source: str
    used: dict[FastPath, str]  # each with a remark, which may be empty
    unused: dict[FastPath, str]  # each with its reason

    def __str__(self) -> str:
        used, unused = (
            ", ".join(NAMES[path] + f" ({paths[path]})" * bool(paths[path]) for path in NAMES if path in paths)
            for paths in (self.used, self.unused)
        )
        return f"Speed-ups, {self.source}: {used or 'none'}.{f' Not used: {unused}.' * bool(unused)}"


def choose(settings: TrainingSettings, obstacles: Mapping[FastPath, str], job: Job) -> set[FastPath]:
    """All ranks call this together, and get the same paths."""
    given = {path: flag for path, flag in _FLAGS.items() if getattr(settings, flag) is not None}
    free = tuple(path for path in NAMES if path not in obstacles and path not in given)
    if settings.speedups != "auto":
        choice = Choice(
            f"as --speedups is {settings.speedups}", dict.fromkeys(free * (settings.speedups == "on"), ""), {}
        )
    elif not fast_paths.is_gpu(ranks.device()):  # so that a run on a CPU is the same on every machine
        choice = Choice("as there is no GPU", {}, {})
    elif not free:
        choice = Choice("with nothing to try", {}, {})
    else:
        choice = _by_trial(free, job)
    for path, flag in given.items():
        if getattr(settings, flag) and path in obstacles:
            log.warning("--%s is off, as %s.", flag, obstacles[path])
        else:
            (choice.used if getattr(settings, flag) else choice.unused)[path] = f"by --{flag}"
    if settings.speedups != "off" and fast_paths.is_gpu(ranks.device()):
        choice.unused.update({path: obstacles[path] for path in _FLAGS if path in obstacles})
    log.info("%s", choice)
    return set(choice.used)


def _by_trial(paths: tuple[FastPath, ...], job: Job) -> Choice:
    """One rank speaks for each kind of card in the job, and a path is used only if it suits them all."""
    keys = ranks.gather(value_digest([machine(ranks.device()), _code(job.users_classes), job.shape, paths])[:16])
    kinds, mine = sorted(set(keys)), keys[ranks.rank()]
    stored = ranks.on_main(lambda: _read_record(job.record)) if job.resumes else {}
    passes = math.inf if _long_job.get() else job.passes_left
    if stored.get("keys") == kinds and not (stored.get("ran_out_of_time") and passes >= SHORT_JOB):
        return Choice("as when the run began", stored["used"], stored["unused"])

    speaks = keys.index(mine) == ranks.rank()
    with signals.deferred():  # so that no child is left on the card
        verdicts = list(filter(None, ranks.on_all(lambda: _verdict(mine, paths, job, passes) if speaks else None)))
        signals.stop_if_asked()
    choices = [_what_pays(paths, verdict, passes) for verdict in verdicts]
    unused = {path: reason for choice in choices for path, reason in choice.unused.items()}
    used = {path: remark for path, remark in choices[0].used.items() if path not in unused}
    record = {"format_version": SPEEDUPS_FORMAT, "keys": kinds, "used": used, "unused": unused}
    record["ran_out_of_time"] = any(verdict.wants_more_time for verdict in verdicts)
    ranks.on_main(lambda: write_json(job.record, record))
    return Choice(choices[0].source, used, unused)


def _read_record(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    stored: dict[str, Any] = read_stored_json(path)
    check_format(stored.get("format_version"), SPEEDUPS_FORMAT, path)
    return stored


def _what_pays(paths: tuple[FastPath, ...], verdict: Verdict, passes: float) -> Choice:
    choice, findings = Choice(verdict.source, {}, {}), {finding.path: finding for finding in verdict.findings}
    rests_on = ""  # each path was tried on top of those that had passed
    for path in paths:
        found = findings.get(path, Finding(path, "untried"))
        gain = f"{found.gain:.2f} ×" if found.gain else ""
        if found.outcome == "untried" and path in SELF_CHECKING:
            choice.used[path] = ""
        elif found.outcome != "passed":
            choice.unused[path] = ": ".join(filter(None, [_OUTCOMES[found.outcome], found.detail or gain]))
        elif rests_on:
            choice.unused[path] = f"tried only with {rests_on}"
        elif path not in SELF_CHECKING and found.before and found.setup > passes * (found.before - (found.after or 0)):
            choice.unused[path], rests_on = f"{gain} would not repay {found.setup:.0f} s in this job", NAMES[path]
        else:
            choice.used[path] = gain
    return choice


def _verdict(key: str, paths: tuple[FastPath, ...], job: Job, passes: float) -> Verdict:
    file, attempts, findings = cache_root() / "speedups" / f"{key}.v{SPEEDUPS_FORMAT}.json", 0, []
    with suppress(UserError, KeyError, TypeError):  # a cache that is absent or damaged is made anew
        stored = read_stored_json(file)
        attempts, findings = int(stored["attempts"]), [Finding(**row) for row in stored["findings"]]
    source, settled = (
        f"by the trial in {file}" if attempts else "with no trial, as the job is short",
        _settled(findings),
    )
    if passes >= SHORT_JOB and attempts < ATTEMPTS and len(settled) < len(paths):
        log.info("Trying the fast paths on this card, for under a minute. --speedups on or off skips that.")
        passed = tuple(finding.path for finding in settled if finding.outcome == "passed")
        start, findings = time.monotonic(), settled + run_trial(job.trial(paths[len(settled) :], passed))
        source = f"by a trial of {time.monotonic() - start:.0f} s"
        attempts = 1 if len(_settled(findings)) > len(settled) else attempts + 1  # at the first path still in doubt
        if not signals.received():
            rows = [finding._asdict() for finding in findings]
            with suppress(OSError):  # a cache that cannot be written costs only another trial
                write_json(file, {"machine": machine(ranks.device()), "attempts": attempts, "findings": rows})
    return Verdict(source, findings, attempts < ATTEMPTS and any(finding.ran_out_of_time for finding in findings))


def _settled(findings: Sequence[Finding]) -> list[Finding]:
    """Each path was tried on top of those before it, so a trial goes on from the first that is still in doubt."""
    return list(takewhile(lambda finding: finding.outcome in ("passed", "slow", "wrong"), findings))


def machine(device: torch.device) -> dict[str, Any]:
    found: dict[str, Any] = {"torch": torch.__version__, "cuda": torch.version.cuda}
    if device.type == "cuda":
        card, driver = torch.cuda.get_device_properties(device), Path("/proc/driver/nvidia/version")
        found["card"] = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        found["driver"] = "".join(re.findall(r"\d+\.\d+[.\d]*", driver.read_text())[:1]) if driver.exists() else None
    return found


def _code(users_classes: Sequence[str]) -> list[str]:
    """A verdict holds only for the code that was tried."""
    ours = source_digests(ops, encoders, heads, modeling, buckets, graphs, objective, techniques)
    return [*ours, *map(file_digest, code_files(users_classes))]
