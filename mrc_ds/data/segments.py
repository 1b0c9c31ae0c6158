"""ESP's segments: where a passage is cut, in characters."""

import re
from functools import lru_cache

import numpy as np

_CLOSERS = "”’」』）)]}】》〉〕»›"
_INSIDE_NUMBERS = ".,．"


@lru_cache(maxsize=8)
def _marks_and_quotes(marks: str) -> re.Pattern[str]:
    return re.compile(f'[{re.escape(marks)}"]')


def segment_cuts(text: str, marks: str) -> np.ndarray:
    """The character offsets at which a new segment starts, in order."""
    cuts, done, in_quotes = [], 0, False
    for match in _marks_and_quotes(marks).finditer(text):
        at, character = match.start(), match[0]
        if at < done:
            continue
        if character not in marks:
            in_quotes = not in_quotes
            continue
        if character in _INSIDE_NUMBERS and text[at - 1 : at].isdigit() and text[at + 1 : at + 2].isdigit():
            continue
        done = at + 1
        while done < len(text):  # further marks, closing quotes and closing brackets stay with this segment
            following = text[done]
            if following == '"' and in_quotes:
                in_quotes = False
            elif following not in marks + _CLOSERS and (following != "'" or text[done + 1 : done + 2].isalnum()):
                break
            done += 1
        cuts.append(done)
    return np.array(cuts, dtype=np.int64)


def segments_spanned(cuts: np.ndarray, start: int, end: int) -> int:
    """In how many segments the characters from `start` up to `end` lie."""
    return int(np.searchsorted(cuts, end) - np.searchsorted(cuts, start, "right")) + 1


def merge_shortest(bounds: np.ndarray, most: int) -> np.ndarray:
    """Joins the two neighbours that are shortest together, until `bounds` marks at most `most` segments."""
    while len(bounds) - 1 > most:
        bounds = np.delete(bounds, np.argmin(bounds[2:] - bounds[:-2]) + 1)
    return bounds
