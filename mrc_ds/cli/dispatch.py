"""The `mrc-ds` command: dispatch, help and exit statuses. `commands/` has the commands."""

import io
import os
import re
import signal
import sys
from collections.abc import Callable

import fire

from mrc_ds import __version__
from mrc_ds.cli import commands  # noqa: F401 (importing them lists them)
from mrc_ds.cli.arguments import bind
from mrc_ds.cli.registry import COMMANDS, SETTINGS_OF
from mrc_ds.settings.flags import help_text
from mrc_ds.system import memory, ranks, threads
from mrc_ds.system.cache import place_caches
from mrc_ds.system.errors import Failure, Interrupted, UserError, first_line, suggest
from mrc_ds.system.files import lack_of_room
from mrc_ds.system.logs import printable, show_logs


def main(argv: list[str] | None = None) -> None:
    run_program(dispatch, argv)


def run_program(program: Callable[[list[str]], None], argv: list[str] | None) -> None:
    """With our logs and caches, and with each failure as a message and an exit status."""
    for stream in (sys.stdout, sys.stderr):  # a compute node's locale is often not UTF-8
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    memory.collect_less_often()
    threads.spin_briefly()
    place_caches()
    show_logs()
    try:
        program(_without_local_rank(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Failure as failure:
        _exit(failure)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if lack_of_room(error):  # each library has its own way to report a full disk
            _exit(Failure(f"{first_line(error)}. Make room, and run the same command again."))
        if isinstance(error, OSError):
            _exit(UserError(f"{error}."))
        raise


def _exit(failure: Failure) -> None:
    """All ranks meet a user's mistake or a signal, so one says it. Any other fault may be this rank's alone."""
    if isinstance(failure, Interrupted) and ranks.size() > 1:
        # srun terminates the others once one rank has exited, and their status would hide why they stopped.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if ranks.is_main() or type(failure) is Failure:
        label = "mrc-ds" if isinstance(failure, Interrupted) else "error"
        print(f"{label}: {printable(str(failure))}", file=sys.stderr, flush=True)
    else:
        ranks.let_main_speak()
    sys.exit(failure.status)


def _without_local_rank(words: list[str]) -> list[str]:
    """The launcher's flag says what LOCAL_RANK says too."""
    kept: list[str] = []
    for word in words:
        if kept and re.fullmatch(r"--local[_-]rank", kept[-1]):
            kept.pop()
        elif not re.fullmatch(r"--local[_-]rank=.*", word):
            kept.append(word)
    return kept


def dispatch(words: list[str]) -> None:
    name, *rest = words or ["--help"]
    if name == "--version":
        print(__version__)
    elif name in ("--help", "-h", "help"):
        summaries = (
            f"  {name:<10} {(command.__doc__ or '').splitlines()[0]}" for name, command in sorted(COMMANDS.items())
        )
        print("usage: mrc-ds COMMAND [--help]\n", *summaries, sep="\n")
    elif name not in COMMANDS:
        raise UserError(f"There is no command {name}.{suggest(name, COMMANDS)} `mrc-ds --help` lists them.")
    elif "--help" in rest or "-h" in rest:
        print(_help(name))
    else:
        values, flags = bind(COMMANDS[name], rest, SETTINGS_OF.get(name, ()))
        COMMANDS[name](*values, **flags)


def _help(name: str) -> str:
    """fire lays out the docstring. It parses nothing."""
    trace = fire.trace.FireTrace(COMMANDS, name=f"mrc-ds {name}")
    text = fire.helptext.HelpText(COMMANDS[name], trace).replace(f"'mrc-ds {name}'", f"mrc-ds {name}")
    text = re.sub(r"(?m)^ +(Type: .*|Default: None|Additional flags are accepted\.|Flags are accepted\.)\n?", "", text)
    text = re.sub(r"(?m)^( +)-\w, ", r"\1", re.sub(r"\n\nNOTES\n.*", "", text))
    return text.rstrip() + "\n" + help_text(SETTINGS_OF.get(name, ()))
