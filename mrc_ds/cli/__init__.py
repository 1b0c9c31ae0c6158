"""The command line: `dispatch.py` dispatches, `arguments.py` parses, and `commands/` has the commands."""

from mrc_ds.cli.dispatch import main

__all__ = ["main"]
