"""For a translation service: the distinct texts go out one to a line, and come back the same way."""

import logging
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import median

from mrc_ds.data.examples import Example
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import write_text
from mrc_ds.system.text import read_text
from mrc_ds.translation.corpus import distinct_texts, provenance, write_corpus

log = logging.getLogger(__name__)

_SAME_IN_A_ROW = 5
_SHORTEST_PASSAGE = 100  # characters: the length of a shorter text says little about that of its translation


def export_texts(examples: Sequence[Example], path: Path) -> None:
    texts = distinct_texts(examples)
    write_text(path, "".join(" ".join(text.split()) + "\n" for text in texts))
    log.info(
        "Wrote %d texts of %d characters to %s. Translate it line for line.", len(texts), sum(map(len, texts)), path
    )


def import_texts(examples: Sequence[Example], path: Path, output: Path, source: str, target: str, model: str) -> None:
    texts = distinct_texts(examples)
    numbered = _numbered_lines(path, texts)
    _check_repeats(path, texts, numbered, {example.context for example in examples})
    _check_shift(path, texts, numbered)
    lines = list(numbered.values())
    record = provenance(examples, model, source, target)
    write_corpus(output, examples, dict(zip(texts, lines, strict=True)), record)
    log.info("Wrote %s.", output)


def _numbered_lines(path: Path, texts: list[str]) -> dict[int, str]:
    """One line for each text, by its number in the file."""
    every = [line.strip() for line in re.split(r"\r*\n|\r", read_text(path).removesuffix("\x1a"))]
    every = every if every[-1] else every[:-1]
    lines = {number: line for number, line in enumerate(every, 1) if line}
    blank = next((number for number, line in enumerate(every, 1) if not line), None)
    if len(lines) != len(texts):
        raise UserError(
            f"{path} has {len(lines)} lines of text, but the data has {len(texts)} distinct texts"
            + (f", and line {blank} is blank. " if blank else ". ")
            + "It must be the translation of the --export_texts file of this data, line for line."
        )
    double_spaced = list(lines) == list(range(1, 2 * len(lines), 2))
    if blank and not double_spaced and not _each_line_fits(texts, list(lines.values())):
        raise UserError(
            f"{path}, line {blank} is blank. If a translation is missing there, another is split over two lines, and "
            "those between belong to other texts. Put each translation on one line, and delete any stray blank line."
        )
    return lines


def _expected_lengths(texts: list[str], lines: list[str]) -> list[float]:
    ratio = median(len(line) / len(text) for text, line in zip(texts, lines, strict=True))
    return [ratio * len(text) for text in texts]


def _each_line_fits(texts: list[str], lines: list[str]) -> bool:
    """Whether the questions, and only they, came back as questions, and no line is far from its text's length."""
    asked, came_back = ([text.rstrip().endswith(("?", "？", "؟")) for text in side] for side in (texts, lines))
    lengths = zip(_expected_lengths(texts, lines), map(len, lines), strict=True)
    return any(asked) and asked == came_back and all(wanted / 2 < found < wanted * 2 for wanted, found in lengths)


def _check_repeats(path: Path, texts: list[str], lines: dict[int, str], passages: set[str]) -> None:
    """Two wordings of a question may have one translation. A passage and a question cannot, nor can many in a row."""

    def refusal(first: int, other: int) -> UserError:
        return UserError(
            f"{path}, lines {first} and {other} both say {lines[first][:80]!r}, though they stand for different "
            "texts. That looks like the service's error message. Have those lines translated again."
        )

    first_seen: dict[str, tuple[int, bool]] = {}
    for text, (number, line) in zip(texts, lines.items(), strict=True):
        first, for_passage = first_seen.setdefault(line, (number, text in passages))
        if for_passage != (text in passages):
            raise refusal(first, number)
    for _, run in groupby(lines, key=lines.__getitem__):
        if len(numbers := list(run)) >= _SAME_IN_A_ROW:
            raise refusal(numbers[0], numbers[-1])


def _check_shift(path: Path, texts: list[str], lines: dict[int, str]) -> None:
    """Where one line is lost and another split, a passage's translation lands on the short question beside it."""
    numbers, found = list(lines), [len(line) for line in lines.values()]
    wanted = _expected_lengths(texts, list(lines.values()))
    for at, length in enumerate(wanted):
        if len(texts[at]) < _SHORTEST_PASSAGE or found[at] > length / 3:
            continue
        for beside in (at - 1, at + 1):
            if 0 <= beside < len(found) and max(3 * wanted[beside], length / 2) < found[beside] < length * 2:
                raise UserError(
                    f"{path}, line {numbers[at]} is far too short for its text, and line {numbers[beside]} has the "
                    "length that it lacks, so the lines have shifted. Compare them with the --export_texts file."
                )
