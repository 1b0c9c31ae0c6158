"""The failures that end with a message and an exit status, not a traceback."""

import difflib
import signal
from collections.abc import Iterable


class Failure(Exception):
    """A run cannot go on. The message names the cause and the cure."""

    status = 1


class UserError(Failure):
    """The input or the settings are wrong."""

    status = 2


class Interrupted(Failure):
    """A signal stopped the work, which was saved first. The status is the shell's: 128 + the signal."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum
        self.status = 128 + signum

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.signum).name}. Run the same command again to go on."


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    names = list(known)
    longer = [other for other in names if len(name) > 2 and other.startswith(name)]
    nearest = difflib.get_close_matches(name, longer or names, n=1, cutoff=0 if longer else 0.5)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The start of another library's message, to quote in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def check_format(found: object, newest: int, what: object) -> None:
    """Refuses a stored format that this release does not know."""
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{what} has no valid format version, so mrc-ds did not write it.")
    if found > newest:
        raise UserError(f"{what} has format version {found}, and this release reads up to {newest}. Upgrade mrc-ds.")
