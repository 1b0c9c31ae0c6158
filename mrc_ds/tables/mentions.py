"""A place in a text that gives a value, and what all the types of value share."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# In which months and units are known by name, from babel. Chinese, Japanese and Korean write theirs as characters.
LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "pl", "ru", "tr", "ar")
# Every character keeps its place.
_NARROW = {wide: wide - 0xFEE0 for wide in (*range(0xFF10, 0xFF1A), 0xFF0D, 0xFF0E, 0xFF0F, 0xFF05)}
_NARROW |= {0x660 + digit: ord(str(digit)) for digit in range(10)} | dict.fromkeys(map(ord, "−–‐‑"), ord("-"))
# No letter of a spaced script, and no digit, comes right before or after.
START, END = r"(?<![0-9A-Za-zÀ-ӿ])", r"(?![0-9A-Za-zÀ-ӿ])"


class Mention(NamedTuple):
    start: int
    end: int
    readings: tuple[str, ...]  # the value as a cell holds it. There are two if the text may mean either


def narrowed(text: str) -> str:
    return text.translate(_NARROW)


def any_of(words: Iterable[str]) -> str:
    """A pattern that tries the longer first."""
    return "|".join(map(re.escape, sorted(words, key=lambda word: (-len(word), word))))


def without_overlaps(found: Iterable[Mention]) -> list[Mention]:
    """In order. Of two that overlap, the earlier stays, or else the longer."""
    kept: list[Mention] = []
    for mention in sorted(found, key=lambda own: (own.start, -own.end)):
        if not kept or mention.start >= kept[-1].end:
            kept.append(mention)
    return kept
