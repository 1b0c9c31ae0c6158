"""Commands that train."""

import shlex
from pathlib import Path

from mrc_ds.cli.registry import command, show
from mrc_ds.runs.settings_file import settings_from
from mrc_ds.settings.groups import GROUPS
from mrc_ds.system import memory, ranks, signals


@command(*GROUPS)
def train(*, config: str | None = None, **flags: str) -> None:
    """Train a reader, or resume its run, and print its scores.

    Args:
        config: A YAML file of settings, which the flags override.
    """
    settings = settings_from(flags, config)
    settings.check_complete()
    with signals.ending_at_once():
        from mrc_ds.training.fit import fit

        memory.reuse_freed_tensors()
        show(fit(settings, config_file=config))


@command(*GROUPS)
def chain(
    recipe: str = "xlrc_chain",
    *,
    output_dir: str | None = None,
    dry_run: bool = False,
    fetch: bool = False,
    rerun: bool = False,
    stage: str | None = None,
    submit: bool = False,
    sbatch: str = "",
    **flags: str,
) -> None:
    """Run a recipe's stages in order. The same command resumes them.

    Each setting below overrides every stage as --KEY, and one stage as --STAGE.KEY.

    Args:
        recipe: A YAML file, or the name of a recipe that ships.
        output_dir: The chain's folder. The default is runs/RECIPE.
        dry_run: Check the recipe, and show the plan and its cost. With --submit, also show the sbatch lines.
        fetch: Only download the sets and models, as on a login node.
        rerun: Train changed stages again, with those after them, and keep the old results.
        stage: Run only this stage.
        submit: Submit one Slurm job per stage, each waiting for the one before.
        sbatch: Options for those jobs, such as "--partition=gpu --gpus-per-node=4 --cpus-per-gpu=4".
    """
    from mrc_ds.chain.recipe import load_recipe

    loaded, given = (
        load_recipe(recipe, output_dir, flags),
        {**flags, **({"output_dir": output_dir} if output_dir else {})},
    )
    with signals.ending_at_once():
        from mrc_ds.chain import runner, slurm
        from mrc_ds.chain.plan import describe_plan

        if dry_run:
            plan, jobs = describe_plan(loaded), slurm.Sbatch(dry_run=True)
            if submit:
                slurm.stage_jobs(loaded, flags, sbatch, rerun, jobs)
            show("\n\n".join([plan, *jobs.lines]))
        elif fetch:
            runner.fetch(loaded)
        elif submit:
            show(slurm.submit_stages(loaded, flags, sbatch, rerun))
        else:
            memory.reuse_freed_tensors()
            fetch_command = shlex.join(["mrc-ds", "chain", str(loaded.path), *runner.as_flags(given), "--fetch"])
            show(runner.run_chain(loaded, fetch_command, only=stage, rerun=rerun))


@command()
def status(folder: str) -> None:
    """Show how far a chain or a run has come.

    Args:
        folder: Its --output_dir.
    """
    from mrc_ds.runs.chains import ChainFolder

    show(ChainFolder(Path(folder)).status_table())


@command(*GROUPS)
def reproduce(
    recipes: str,
    *,
    seeds: tuple[int, ...] = (1, 2, 3),
    only: str = "*",
    output_dir: str = "runs/reproduce",
    table: bool = False,
    dry_run: bool = False,
    fetch: bool = False,
    prepare: bool = False,
    rerun: bool = False,
    submit: bool = False,
    sbatch: str = "",
    task: int | None = None,
    **flags: str,
) -> None:
    """Run a table of recipes over several seeds, and print it beside the published figures.

    The settings below override every recipe.

    Args:
        recipes: esp, ablations, xlrc, a folder of your own, or one recipe.
        seeds: With commas between.
        only: Only the recipes whose names match this pattern, such as "cmrc_bert_*".
        output_dir: Each run goes to RECIPE/seed-N in this folder.
        table: Only print the table of what has finished.
        dry_run: Check the recipes and show the plan. With --submit, also show the sbatch lines.
        fetch: Only download the sets and models, as on a login node.
        prepare: Only download and translate, as the job does for which a submitted array waits.
        rerun: Train again the runs that have other data or settings, and keep the old results.
        submit: Submit the runs as a Slurm array.
        sbatch: Options for that array.
        task: Run only this one, counting from 0, as a task of the array does.
    """
    with signals.ending_at_once():
        from mrc_ds.chain.experiments import Experiment
        from mrc_ds.chain.slurm import Sbatch

        experiment = Experiment.load(recipes, only, seeds, Path(output_dir), flags)
        if dry_run:
            plan, jobs = experiment.dry_run(), Sbatch(dry_run=True)
            if submit:
                experiment.jobs(sbatch, rerun, jobs)
            show("\n\n".join([plan, *jobs.lines]))
        elif submit:
            show(experiment.submit(sbatch, rerun))
        elif fetch:
            experiment.fetch()
        elif prepare:
            experiment.prepare()
        else:
            if not table:
                memory.reuse_freed_tensors()
                experiment.run(task, rerun)
            show(experiment.table() if ranks.is_main() else "")


@command()
def cache(*, prune: float | None = None, cache_dir: str | None = None) -> None:
    """List the cached windows and teachers' answers, or delete old ones.

    Args:
        prune: Delete those unused for so many days, and what killed jobs left. 0 deletes all.
        cache_dir: The folder, if the runs were given one.
    """
    from mrc_ds.data.windows import cache as windows
    from mrc_ds.runs.tables import table

    folder = windows.cache_folder(cache_dir)
    listed = windows.entries(folder) if prune is None else windows.prune(windows.entries(folder), prune)
    rows = [[entry.path.name, f"{entry.size / 2**20:.1f}", f"{entry.idle_days:.1f}"] for entry in listed]
    total = f"{len(listed)} entries of {sum(entry.size for entry in listed) / 2**20:.1f} MiB in {folder}."
    show(f"{table(['entry', 'MiB', 'days unused'], rows)}\n\n{'' if prune is None else 'Deleted '}{total}")
