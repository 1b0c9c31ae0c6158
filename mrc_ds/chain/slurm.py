"""Submits the shipped Slurm scripts: a job per stage, or an array."""

import logging
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from os import environ
from pathlib import Path

from mrc_ds.chain.checks import (
    SKIP,
    check_outputs,
    check_settings,
    fates,
    first_changed,
    refuse_outdated,
    settle_changes,
)
from mrc_ds.chain.preparation import data_files, plan_preparation
from mrc_ds.chain.recipe import Recipe
from mrc_ds.chain.runner import as_flags
from mrc_ds.runs.chains import ChainFolder
from mrc_ds.runs.tables import table
from mrc_ds.system.cache import shipped
from mrc_ds.system.errors import UserError

log = logging.getLogger(__name__)


class Sbatch:
    """Submits jobs, and keeps the command line of each. In a dry run it only keeps the lines."""

    def __init__(self, dry_run: bool) -> None:
        self.dry_run, self.lines = dry_run, list[str]()

    def __call__(self, script: str, options: Sequence[str], arguments: Sequence[str]) -> str:
        """Takes `slurm/SCRIPT` of the current folder if it is there, else the shipped one. Returns the job's id."""
        path = Path("slurm", script) if Path("slurm", script).exists() else shipped("slurm") / script
        command = ["sbatch", "--parsable", *options, str(path), *arguments]
        self.lines.append(shlex.join(command))
        if self.dry_run:
            return f"JOB{len(self.lines)}"
        if not shutil.which("sbatch"):
            raise UserError("--submit needs Slurm's sbatch, which is not on the PATH.")
        log.info("%s", self.lines[-1])
        env = {"MRC_PYTHON": sys.executable, **environ}
        done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
        if done.returncode:
            raise UserError(f"sbatch refused the job: {done.stderr.strip()}")
        return done.stdout.strip().split(";")[0]


def after(job: str) -> list[str]:
    """The options of a job that starts once that one has succeeded, and is dropped if it fails."""
    return [f"--dependency=afterok:{job}", "--kill-on-invalid-dep=yes"]


def settle_before_submitting(recipe: Recipe, rerun: bool) -> None:
    """Changed stages are refused here, before any wait in the queue. If files are lacking, only the job can tell."""
    check_outputs(recipe)
    plan = plan_preparation(recipe, recipe.stages)
    if not rerun:
        refuse_outdated(recipe.stages, plan)
    if not plan.lines() and first_changed(recipe, on_job_node=False):
        with ChainFolder(recipe.folder).lock():
            settle_changes(recipe, rerun, on_job_node=False)


def submit_stages(recipe: Recipe, flags: Mapping[str, object], options: str, rerun: bool) -> str:
    """One job for each unfinished stage, each waiting for the one before to succeed."""
    check_settings(recipe)
    settle_before_submitting(recipe, rerun)
    folder = ChainFolder(recipe.folder)
    with folder.lock():
        recipe.write_index()
    jobs = stage_jobs(recipe, flags, options, rerun, Sbatch(dry_run=False))
    return table(["stage", "job"], list(jobs.items())) if jobs else folder.status_table()


def stage_jobs(
    recipe: Recipe, flags: Mapping[str, object], options: str, rerun: bool, sbatch: Sbatch
) -> dict[str, str]:
    """The id of each stage's job."""
    jobs: dict[str, str] = {}
    outdated = set(plan_preparation(recipe, recipe.stages).outdated)
    for stage, fate in zip(recipe.stages, fates(recipe)[0], strict=True):
        if fate == SKIP and not jobs and outdated.isdisjoint(data_files(stage.settings)):
            continue
        waits = after(list(jobs.values())[-1]) if jobs else []
        resources = [f"--job-name={recipe.path.stem}-{stage.name}", *shlex.split(options), *shlex.split(stage.sbatch)]
        arguments = [str(recipe.path), f"--output_dir={recipe.folder}", f"--stage={stage.name}", *as_flags(flags)]
        try:
            jobs[stage.name] = sbatch("xlrc_chain.sh", [*resources, *waits], arguments + ["--rerun"] * rerun)
        except UserError as error:
            queued = f" Already submitted: {', '.join(jobs.values())}." if jobs else ""
            raise UserError(f"stage {stage.name}: {error}{queued}") from None
    return jobs
