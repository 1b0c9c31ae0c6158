"""The failures that end with a message and an exit status, not a traceback."""

import difflib
import re
import signal
import string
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
    """A sentence that offers the known name of which this one is a misspelling, or nothing if there is none."""
    words = {other: _words(other) for other in known}
    typed = _words(name)
    same = [
        other for other, own in words.items() if "".join(typed) in ("".join(own), "".join(own).rstrip(string.digits))
    ]
    # Judged word by word: `min_steps` and `max_steps` differ in only two letters, but mean different things.
    near = [other for other, own in words.items() if len(own) == len(typed) and all(map(_is_near_word, typed, own))]
    nearest = difflib.get_close_matches(name, same or near, 1, 0)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def _words(name: str) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+", name.lower())


def _is_near_word(word: str, other: str) -> bool:
    """The same word, cut short, or with one slip of the finger; a long one may have two."""
    shorter, longer = sorted((word, other), key=len)
    if len(longer) < 3 or longer.isdigit():
        return word == other
    shared = sum(block.size for block in difflib.SequenceMatcher(None, word, other).get_matching_blocks())
    return (len(shorter) >= 3 and longer.startswith(shorter)) or len(longer) - shared <= (1 if len(longer) < 8 else 2)


def first_line(error: BaseException) -> str:
    """The start of another library's message, to quote in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def check_format(found: object, newest: int, what: object) -> None:
    """Refuses a stored format that this release does not know."""
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{what} has no valid format version, so mrc-ds did not write it.")
    if found > newest:
        raise UserError(f"{what} has format version {found}, and this release reads up to {newest}. Upgrade mrc-ds.")
