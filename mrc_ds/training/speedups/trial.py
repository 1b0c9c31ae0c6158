"""A trial of the fast paths in a child process, so that one that crashes or hangs costs only the time.

`bench.py` is the child. It writes a line as it begins each path, and another with what it found.
"""

import math
import os
import pickle
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from mrc_ds.data.windows.windower import Window
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import EncoderSettings
from mrc_ds.system import signals
from mrc_ds.system.children import run_child
from mrc_ds.system.files import read_journal
from mrc_ds.training.speedups.fast_paths import FastPath
from mrc_ds.training.techniques.contract import Technique

CHILD = f"{__package__}.bench"
OUT_OF_TIME = "the time ran out"
Outcome = Literal["passed", "slow", "wrong", "too large", "crashed", "late", "untried"]


class Limits(NamedTuple):
    """In seconds. A path's own limit leaves time for those after it."""

    whole: float
    by_path: dict[FastPath, float]


LIMITS = Limits(55, {"attention": 15, "kernels": 15, "graphs": 25})


class Finding(NamedTuple):
    path: FastPath
    outcome: Outcome
    detail: str = ""
    before: float | None = None  # the seconds of a pass without it, if that fits in memory
    after: float | None = None
    setup: float = 0.0  # the seconds that it adds to the start of a run

    @property
    def gain(self) -> float | None:
        return self.before / self.after if self.before and self.after else None

    @property
    def ran_out_of_time(self) -> bool:
        """That may say more of a cold disk or a busy node than of the path."""
        return self.outcome == "late" or (self.outcome, self.detail) == ("untried", OUT_OF_TIME)


@dataclass(frozen=True)
class Trial:
    """All that the child is told."""

    model_folder: Path
    trust_remote_code: bool
    spec: ModelSpec
    packed: bool
    dropout: float | None
    checkpointing: bool
    sharded: bool  # the whole model may not fit on a card, so only its first layers are tried
    ranks_sharing_state: int
    device: torch.device
    sample: list[list[Window]]  # passes of the job
    most_tokens: int
    paths: tuple[FastPath, ...]  # to try
    passed: tuple[FastPath, ...] = ()  # under an earlier child, or in an earlier job
    techniques: tuple[Technique, ...] = ()  # which have not yet changed a model
    encoder: EncoderSettings = EncoderSettings()  # noqa: RUF009 (it is frozen)


def run_trial(trial: Trial, limits: Limits | None = None) -> list[Finding]:
    """One for each path. When a path ends its child, another child goes on with the rest."""
    limits = limits or LIMITS
    deadline, findings, cause = time.monotonic() + limits.whole, list[Finding](), OUT_OF_TIME
    while (left := trial.paths[len(findings) :]) and time.monotonic() < deadline and not signals.received():
        passed = trial.passed + tuple(finding.path for finding in findings if finding.outcome == "passed")
        rows, late, ending = _run_child(replace(trial, paths=left, passed=passed), limits, deadline)
        findings += [Finding(**row) for row in rows if "outcome" in row]
        if not rows:
            cause = cause if late else f"the trial could not start: {ending}"
            break
        if "outcome" not in rows[-1]:
            findings.append(Finding(rows[-1]["path"], "late") if late else Finding(rows[-1]["path"], "crashed", ending))
    return findings + [Finding(path, "untried", cause) for path in trial.paths[len(findings) :]]


def _run_child(trial: Trial, limits: Limits, deadline: float) -> tuple[list[dict], bool, str]:
    """Its lines, whether it had to be stopped, and how it ended."""
    seen, until = 0, deadline

    def is_late() -> bool:
        """Each path has a limit of its own, from the moment that the child begins it."""
        nonlocal seen, until
        if len(rows := read_journal(journal)) > seen:
            own = math.inf if "outcome" in rows[-1] else limits.by_path.get(rows[-1]["path"], math.inf)
            seen, until = len(rows), min(time.monotonic() + own, deadline)
        return time.monotonic() > until

    with tempfile.TemporaryDirectory(prefix="mrc-ds-trial-") as scratch:
        job, journal, output = (Path(scratch) / name for name in ("trial.pickle", "findings.jsonl", "output.txt"))
        job.write_bytes(pickle.dumps(trial))
        arguments = job, journal, math.ceil(deadline - time.monotonic()) + 5
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}  # for a user's code
        ending = run_child(CHILD, arguments, env=env, output=output, is_late=is_late)
        return read_journal(journal), ending.stopped, ending.cause
