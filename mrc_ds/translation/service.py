"""For a translation service: the distinct texts go out one to a line, and come back the same way."""

import logging
import math
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from statistics import correlation, median, pstdev

from mrc_ds.data.examples import Example
from mrc_ds.runs.ownership import Guard
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import value_digest
from mrc_ds.system.text import read_text
from mrc_ds.translation import exports
from mrc_ds.translation.corpus import Output, corpus_data, distinct_texts, provenance

log = logging.getLogger(__name__)

_SAME_IN_A_ROW = 5
_LOOSE_CORRELATION = 0.75  # between the logarithms of the lengths of texts and of their translations
_SHORTEST_PASSAGE = 100  # characters: the length of a shorter text says little about that of its translation


def export_texts(examples: Sequence[Example], path: Path, guard: Guard) -> None:
    texts = _texts(examples)
    guard.check_files([path])
    guard.write_text(path, "".join(f"{exports.as_line(text)}\n" for text in texts))
    exports.remember(texts)
    log.info(
        "Wrote %d texts of %d characters to %s. Translate it line for line.", len(texts), sum(map(len, texts)), path
    )


def import_texts(
    examples: Sequence[Example],
    path: Path,
    output: Path,
    source: str,
    target: str,
    model: str,
    *,
    exported: Path | None = None,
    inputs: Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """`exported` is the file that `path` translates, and `inputs` are the `input_digests` of the data."""
    done = _translations(examples, path, exported)
    record = provenance(examples, model, source, target, imported=value_digest(done))
    corpus = Output(output, "translation", record, inputs, overwrite)
    with corpus.lock():
        if not corpus.finished():
            corpus.write(corpus_data(examples, done))
            log.info("Wrote %s.", output)


def _texts(examples: Sequence[Example]) -> list[str]:
    return [text for text in distinct_texts(examples) if text.strip()]


def _translations(examples: Sequence[Example], path: Path, exported: Path | None) -> dict[str, str]:
    """Each text gets the line on which it was exported, wherever it stands in the data now."""
    every = [line.strip() for line in re.split(r"\r*\n|\r", read_text(path).removesuffix("\x1a"))]
    every = every if every[-1] else every[:-1]
    lines = {number: line for number, line in enumerate(every, 1) if line}
    blank = next((number for number, line in enumerate(every, 1) if not line), None)
    wanted = _texts(examples)
    order = exports.order_in(exported) if exported else exports.find_order(path, list(lines.values()), wanted)
    if len(lines) != len(order):
        raise UserError(
            f"{path} has {len(lines)} lines of text, but {exported or 'the data'} has {len(order)} distinct texts"
            + (f", and line {blank} is blank. " if blank else ". ")
            + "It must be the translation of the --export_texts file of this data, line for line."
        )
    keys, line_of = {text: exports.line_key(text) for text in wanted}, dict(zip(order, lines, strict=True))
    if new := [text for text, key in keys.items() if key not in line_of]:
        raise UserError(
            f"The data has changed since it was exported: {path} has no line for {len(new)} of its texts, first "
            f"{new[0][:80]!r}. Export it again, or import with the data as it was."
        )
    text_on = {line_of[key]: text for text, key in keys.items()}
    used = {number: line for number, line in lines.items() if number in text_on}
    texts, passages = [text_on[number] for number in used], {example.context for example in examples}
    double_spaced = list(lines) == list(range(1, 2 * len(lines), 2))
    if blank and not double_spaced and not _each_line_fits(texts, list(used.values())):
        raise UserError(
            f"{path}, line {blank} is blank. If a translation is missing there, another is split over two lines, and "
            "those between belong to other texts. Put each translation on one line, and delete any stray blank line."
        )
    _check_repeats(path, texts, used, passages)
    _check_shift(path, texts, used)
    _check_order(path, texts, list(used.values()), passages)
    return {text: lines[line_of[key]] for text, key in keys.items()}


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


def _check_order(path: Path, texts: list[str], lines: list[str], passages: set[str]) -> None:
    """Longer texts have longer translations. In another order they do not, among the passages or the questions."""
    for are_passages in (True, False):
        pairs = [pair for pair in zip(texts, lines, strict=True) if (pair[0] in passages) == are_passages]
        ours, theirs = ([math.log(len(pair[side])) for pair in pairs] for side in (0, 1))
        if len(pairs) < 10 or pstdev(ours) < 0.2 or not pstdev(theirs):  # then lengths say nothing
            continue
        found = max(correlation(ours, theirs), 0)
        # By Fisher's transform, this is how many standard errors it lies below that of a loose translation.
        if found < 0.4 and (math.atanh(_LOOSE_CORRELATION) - math.atanh(found)) * math.sqrt(len(pairs) - 3) > 4:
            raise UserError(
                f"The lengths of the lines in {path} do not follow those of their texts, so they are in another order "
                "or translate other data. Name the file that was translated with --exported_texts."
            )
