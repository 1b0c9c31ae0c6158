"""The commands. Each imports what it needs when it runs, so `--help` and `evaluate` stay quick."""

from mrc_ds.cli.commands import analysing, answering, preparing, project, serving, training, translations

__all__ = ["analysing", "answering", "preparing", "project", "serving", "training", "translations"]
