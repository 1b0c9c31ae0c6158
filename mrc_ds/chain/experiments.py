"""A table of recipes over several seeds: mean ± deviation beside the published figures."""

import shlex
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from mrc_ds.chain import running
from mrc_ds.chain.checking import check_settings, is_finished
from mrc_ds.chain.preparing import plan_preparation
from mrc_ds.chain.recipe import Recipe, find_recipe, load_recipe
from mrc_ds.chain.slurm import sbatch
from mrc_ds.runs.tables import table
from mrc_ds.scoring.results import StoredResults
from mrc_ds.system.cache import shipped
from mrc_ds.system.errors import UserError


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
                *running.as_flags({"only": only, "seeds": ",".join(map(str, seeds)), "output_dir": folder, **flags}),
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
            running.fetch(recipe)

    def run(self, task: int | None) -> None:
        if task is not None and not 0 <= task < len(self.tasks):
            raise UserError(f"--task must be from 0 to {len(self.tasks) - 1}, not {task}.")
        self.check()
        for recipe in self.tasks if task is None else [self.tasks[task]]:
            running.run_chain(recipe, self.flags)

    def submit(self, options: str) -> str:
        """A Slurm array of the unfinished tasks."""
        self.check()
        pending = [str(number) for number, recipe in enumerate(self.tasks) if not is_finished(recipe.stages[-1])]
        if not pending:
            return self.table()
        job = sbatch("reproduce.sh", [f"--array={','.join(pending)}", *shlex.split(options)], self.arguments)
        return f"Submitted the array {job} of {len(pending)} tasks. For the scores, put --table in place of --submit."

    def table(self) -> str:
        """Each scoring is decoded from the saved logits, so one training gives a row for each."""
        lines = []
        for row in self.rows:
            recipe = row[0]
            runs = [StoredResults.open(seeded.stages[-1].run.path) for seeded in row if is_finished(seeded.stages[-1])]
            for scoring in recipe.scorings or (None,):
                changed: dict[str, Any] = {"scoring": scoring} if scoring else {}
                metrics = [saved.judged(replace(saved.answers, **changed)).metrics for saved in runs]
                used = scoring or (runs[0].answers.scoring if runs else recipe.stages[-1].settings.scoring)
                published = " / ".join(map(str, recipe.published.get(str(used), ()))) or "-"
                cells = [_spread([found[key] for found in metrics]) for key in ("exact_match", "f1")]
                lines.append([recipe.path.stem, used or "-", f"{len(runs)} of {len(row)}", *cells, published])
        return table(["recipe", "scoring", "seeds", "EM", "F1", "published EM / F1"], lines)


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.2f}" if values else "-"
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"
