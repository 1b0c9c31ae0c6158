"""A table of recipes over several seeds: mean ± deviation beside the published figures."""

import shlex
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

from mrc_ds.chain import runner
from mrc_ds.chain.checks import check_settings, fates, first_changed, is_finished
from mrc_ds.chain.preparation import plan_preparation
from mrc_ds.chain.recipe import Recipe, find_recipe, load_recipe
from mrc_ds.chain.slurm import Sbatch, after, settle_before_submitting
from mrc_ds.runs.tables import table
from mrc_ds.scoring.results import StoredResults
from mrc_ds.settings.flags import is_free
from mrc_ds.system.cache import shipped
from mrc_ds.system.errors import UserError
from mrc_ds.training.plan import resolve


@dataclass(frozen=True)
class Experiment:
    """Each recipe of a table, once for each seed."""

    rows: list[list[Recipe]]
    flags: Mapping[str, str]
    arguments: list[str]  # with which `mrc-ds reproduce` loads it again

    @classmethod
    def load(cls, name: str, only: str, seeds: Sequence[int], folder: Path, flags: Mapping[str, str]) -> "Experiment":
        """`name` is a folder of recipes, shipped or not, or one recipe."""
        if "seed" in flags or not seeds or len(set(seeds)) < len(seeds):
            raise UserError("Pass the seeds as --seeds 1,2,3, each once.")
        home = next((path for path in (Path(name), shipped("recipes") / name) if any(path.glob("*.yaml"))), None)
        paths = [
            path for path in (sorted(home.glob("*.yaml")) if home else [find_recipe(name)]) if fnmatch(path.stem, only)
        ]
        if not paths:
            raise UserError(f"No recipe of {name} matches --only {only}.")
        return cls(
            [
                [
                    load_recipe(str(path), str(folder / path.stem / f"seed-{seed}"), {**flags, "seed": seed})
                    for seed in seeds
                ]
                for path in paths
            ],
            flags,
            [
                name,
                *runner.as_flags({"only": only, "seeds": ",".join(map(str, seeds)), "output_dir": folder, **flags}),
            ],
        )

    @property
    def tasks(self) -> list[Recipe]:
        return [recipe for row in self.rows for recipe in row]

    def check(self) -> None:
        for recipe, *_ in self.rows:
            check_settings(recipe)
            plan_preparation(recipe, recipe.stages)

    def fetch(self) -> None:
        for recipe, *_ in self.rows:
            runner.fetch(recipe)

    def dry_run(self) -> str:
        """What a run would do. It writes nothing and downloads nothing."""
        self.check()
        rows = [
            [recipe.path.stem, recipe.stages[0].settings.seed, ", ".join(_fates(recipe)), recipe.description]
            for recipe in self.tasks
        ]
        return "\n".join([*self._preparation(self.tasks), table(["recipe", "seed", "plan", "what"], rows)])

    @staticmethod
    def _preparation(tasks: Sequence[Recipe]) -> list[str]:
        return list(dict.fromkeys(line for task in tasks for line in plan_preparation(task, task.stages).lines()))

    def prepare(self) -> None:
        """Downloads and translates for all the tasks, on all ranks together."""
        for recipe, *_ in self.rows:
            runner.prepare_files(recipe, self._fetch_command())

    def _fetch_command(self) -> str:
        return shlex.join(["mrc-ds", "reproduce", *self.arguments, "--fetch"])

    def run(self, task: int | None, rerun: bool) -> None:
        if task is not None and not 0 <= task < len(self.tasks):
            raise UserError(f"--task must be from 0 to {len(self.tasks) - 1}, not {task}.")
        self.check()
        for recipe in self.tasks if task is None else [self.tasks[task]]:
            runner.run_chain(recipe, self._fetch_command(), rerun=rerun)

    def submit(self, options: str, rerun: bool) -> str:
        """A Slurm array of the unfinished tasks. One job first makes their files, while the array holds no GPU."""
        self.check()
        for recipe in self.tasks:
            settle_before_submitting(recipe, rerun)
        return self.jobs(options, rerun, Sbatch(dry_run=False))

    def jobs(self, options: str, rerun: bool, sbatch: Sbatch) -> str:
        pending = {number: task for number, task in enumerate(self.tasks) if not _counts(task)}
        if not pending:
            return self.table()
        resources, arguments = shlex.split(options), [*self.arguments, *["--rerun"] * rerun]
        waiting = ""
        if self._preparation(list(pending.values())):
            first = sbatch("reproduce.sh", [*resources, "--array=0"], [*self.arguments, "--prepare"])
            resources, waiting = [*resources, *after(first)], f" It waits for the job {first}, which makes its files."
        job = sbatch("reproduce.sh", [f"--array={','.join(map(str, pending))}", *resources], arguments)
        submitted = f"Submitted the array {job} of {len(pending)} tasks."
        return f"{submitted}{waiting} For the scores, put --table in place of --submit."

    def table(self) -> str:
        """Each scoring is decoded from the saved logits, so one training gives a row for each."""
        lines, notes = [], []
        for row in self.rows:
            recipe, runs = row[0], []
            for seeded in filter(lambda seeded: is_finished(seeded.stages[-1]), row):
                if objection := _objection(seeded):
                    notes.append(f"{seeded.folder} is not counted, as {objection}")
                else:
                    runs.append(StoredResults.open(seeded.stages[-1].run.path))
            for scoring in recipe.scorings or (resolve(recipe.stages[-1].settings).scoring,):
                metrics = [saved.judged(replace(saved.answers, scoring=scoring)).metrics for saved in runs]
                cells = [_spread([found[key] for found in metrics]) for key in ("exact_match", "f1")]
                published = " / ".join(map(str, recipe.published.get(str(scoring), ()))) or "-"
                lines.append([recipe.path.stem, scoring, f"{len(runs)} of {len(row)}", *cells, published])
        if changed := [name for name in self.flags if not is_free(name.rpartition(".")[2])]:
            notes.append(f"These rows depart from their recipes by --{', --'.join(changed)}.")
        return "\n".join([table(["recipe", "scoring", "seeds", "EM", "F1", "published EM / F1"], lines), *notes])


def _fates(recipe: Recipe) -> list[str]:
    return [f"{stage.name}: {fate}" for stage, fate in zip(recipe.stages, fates(recipe)[0], strict=True)]


def _counts(recipe: Recipe) -> bool:
    return is_finished(recipe.stages[-1]) and not _objection(recipe)


def _objection(recipe: Recipe) -> str | None:
    """Why the finished run in the recipe's folder cannot stand for the recipe, if it cannot."""
    if lacking := plan_preparation(recipe, recipe.stages).lines():
        return f"its data cannot be checked. This is still to do: {lacking[0]}."
    if changed := first_changed(recipe, on_job_node=False):
        number, differences = changed
        return f"its stage {recipe.stages[number].name} ran with other data or settings: {'; '.join(differences)}."
    return None


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.2f}" if values else "-"
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"
