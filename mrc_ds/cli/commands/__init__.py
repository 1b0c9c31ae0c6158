"""The commands. Each imports what it needs when it runs, so `--help` and `evaluate` stay quick."""

from mrc_ds.cli.commands import analysis, answers, data, deployment, generation, project, runs, translations

__all__ = ["analysis", "answers", "data", "deployment", "generation", "project", "runs", "translations"]
