"""Kills two-rank runs at random moments, resumes them, and compares the weights with an undisturbed run's.

python -m tests.training.random_kills [KILLS]
"""

import os
import random
import re
import sys
import tempfile
from pathlib import Path
from signal import SIGKILL

from tests.support.files import XLRC, quick_settings, weights_bytes
from tests.support.launching import assert_finished, job, run_jobs
from tests.support.models import Encoders

STAGES = ("zero1", "zero2", "zero3")


def kill_at_random(root, model, kills):
    """For each kill: the stage, the moment, the step resumed from, whether it came in a save, and the verdict."""

    def settings(name, zero):  # saving at every step, so that many kills come in the middle of a save
        return quick_settings(model, root / name, **XLRC, deepspeed=zero, max_steps=24, save_steps=1)

    (root / "whole").mkdir()
    whole = run_jobs(
        root / "whole", {f"{zero}{n}": job(settings(f"{zero}-{n}", zero)) for n in (0, 1) for zero in STAGES}
    )
    rng, plans, jobs = random.Random(0), [], {}
    for number in range(kills):
        zero = STAGES[number % 3]
        moment = rng.uniform(0.2, 0.85) * whole[f"{zero}1"].seconds  # the second ones found the windows cached
        plans.append((zero, moment))
        jobs[f"kill{number}"] = job(settings(str(number), zero), kill_after=[moment])
        jobs[f"resume{number}"] = job(
            settings(str(number), zero), before=[("copy", root / str(number), root / f"{number}-left")]
        )
        (root / str(number)).mkdir()
    outcomes = run_jobs(root, jobs)
    for number, (zero, moment) in enumerate(plans):
        assert_finished(outcomes[f"resume{number}"])
        yield {
            "zero": zero,
            "seconds": round(moment, 2),
            "killed": -SIGKILL in outcomes[f"kill{number}"].statuses,
            "in_a_save": (root / f"{number}-left/checkpoints/.partial").exists(),
            "resumed_after": int([0, *re.findall(r"Resuming after step (\d+)", outcomes[f"resume{number}"].log)][-1]),
            "identical": weights_bytes(root / str(number)) == weights_bytes(root / f"{zero}-0"),
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["WANDB_MODE"] = "disabled"
        rows = list(kill_at_random(Path(scratch), Encoders(Path(scratch))("bert"), int([20, *sys.argv[1:]][-1])))
    print(*rows, sep="\n")
    print({key: sum(row[key] for row in rows) for key in ("killed", "in_a_save", "identical")}, "of", len(rows))
    sys.exit(not all(row["identical"] for row in rows))
