"""Joins a PDF's lines into running text: past its headers and page numbers, and over the breaks inside words."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

from mrc_ds.data.words import UNSPACED
from mrc_ds.documents.cells import LIST_MARK
from mrc_ds.documents.document import BLOCK, PARAGRAPH
from mrc_ds.documents.layout import Line, Run, Span, runs_of

_MARGIN_LINES = 3  # at the top of a page, and at its bottom, that may be a header or a footer
_PAGE_NUMBER = re.compile(
    r"\W*(page|seite|p\.|第)?\s*\d+\s*(页|頁)?(\W*(of|von|/|共)\s*\d+\s*(页|頁)?)?\W*", re.IGNORECASE
)
_ENDED = re.compile(r"[.!?:;。！？：；][\"”’')）」]*$")
_LABEL = re.compile(r"[^\W\d][\w ]{0,20}(:\s|：|:$)")
_UNSPACED = re.compile(f"[{UNSPACED}\u3000-\u303f\uff00-\uffef]")
_SHORT = 0.75  # of its column's width: a line that ends before that was ended on purpose
# After these, a hyphen at the end of a line is nearly always the word's own.
_COMPOUNDING = re.compile(
    "well|non|self|half|ex|co|so|all|long|short|full|part|high|low|third|"
    "(twen|thir|for|fif|six|seven|eigh|nine)ty|one|two|three|four|five|six"
)

Piece = tuple[str, str, str]  # as `Document.of` takes them


def pieces_of(pages: Sequence[list[Line]]) -> Iterator[Piece]:
    """The text of the headers and footers comes once, at the end, as a letterhead may hold an answer."""
    margins: dict[str, str] = {}
    runs = [
        (f"page {number}", run)
        for number, lines in enumerate(_without_margins(pages, margins), 1)
        for run in runs_of(lines)
    ]
    hyphens = _Hyphens([line.text for _, run in runs for line in run.lines])
    last: list[str] | None = None
    for (earlier_page, earlier), (page, run) in pairwise([("", Run([])), *runs]):
        for above, line, parting in zip([None, *run.lines], run.lines, _partings(run), strict=False):
            if above is None and last and _goes_on(earlier, run, turns_page=page != earlier_page):
                parting = " "
            elif above is None and not (earlier.is_cell or run.is_cell) and page != earlier_page:
                parting = PARAGRAPH
            if last and parting == " ":
                last[2], parting = hyphens.join(last[2], line.text)
            if last:
                yield last[0], last[1], last[2]
            last = [page, parting, line.text]
    if last:
        yield last[0], last[1], last[2]
    yield from ((name, BLOCK, text) for text, name in margins.items())


def _goes_on(before: Run, run: Run, turns_page: bool) -> bool:
    """Whether a sentence runs from the bottom of one page or column to the top of the next."""
    end, start = before.lines[-1], run.lines[0]
    if before.is_cell or run.is_cell or _ENDED.search(end.text) or _starts_anew(start.text):
        return False
    return start.text[0].islower() or (turns_page and abs(end.size - start.size) < 0.1 * end.size)


def _starts_anew(text: str) -> bool:
    return bool(_LABEL.match(text) or LIST_MARK.fullmatch(text.split()[0]) or re.match("第.{1,5}[条條章]", text))


def _partings(run: Run) -> Iterator[str]:
    """What comes before each line. A space stands for a line that only wrapped."""
    yield BLOCK
    left, right = min(line.left for line in run.lines), max(line.right for line in run.lines)
    drops = [(above.y - line.y) / line.size for above, line in pairwise(run.lines)]
    usual = min(median(drops or [0]), 2.5)
    for (above, line), drop in zip(pairwise(run.lines), drops, strict=True):
        if run.is_cell or (line.text[0].islower() and not _starts_anew(line.text)):
            yield " "
            continue
        is_short = above.right - above.left < _SHORT * (right - left) and right - above.right + above.left - left > 0
        is_apart = drop > 1.3 * usual or abs(above.size - line.size) > 0.1 * line.size
        is_item = _starts_anew(line.text) and (_ENDED.search(above.text) or _LABEL.match(above.text))
        yield PARAGRAPH if is_short or is_apart or is_item else " "


class _Hyphens:
    """A hyphen at a line's end may have split a word, or belong to it. The document's other words often tell."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._words = {word for line in lines for word in re.findall(r"\w+(?:-\w+)*", line.lower())}
        # Many programs never split a word. The cases that can be told show whether this document's did.
        told = Counter(self._told(*halves) for pair in pairwise(lines) if (halves := self._halves(*pair)))
        self._splits_words = told[True] >= told[False]

    @staticmethod
    def _halves(above: str, below: str) -> tuple[str, str] | None:
        first, second = re.search(r"[\w-]*\w(?=[-\u2010]$)", above[-80:]), re.match(r"\w[\w-]*", below)
        return (first[0], second[0]) if first and second else None

    def _told(self, first: str, second: str) -> bool | None:
        """Whether they are one word, if that can be told."""
        if (first + second).lower() in self._words:
            return True
        return False if f"{first}-{second}".lower() in self._words else None

    def join(self, above: str, below: str) -> tuple[str, str]:
        """The upper line as it is read, and what stands between the two."""
        if halves := self._halves(above, below):
            first, second = halves
            if (is_split := self._told(first, second)) is None:
                could_be = (first + second).isalpha() and first[-1].isupper() >= second[0].isupper()
                is_split = could_be and self._splits_words and not _COMPOUNDING.fullmatch(first.lower())
            return above[:-1] if is_split else above, ""
        is_unspaced = _UNSPACED.match(above[-1]) or _UNSPACED.match(below)
        # Chinese wraps anywhere, also inside a number.
        in_number = re.search(f"{_UNSPACED.pattern}[\\d.,]+$", above[-40:]) and re.match(
            f"[\\d.,]+{_UNSPACED.pattern}", below
        )
        return above, "" if above[-1] == "\xad" or is_unspaced or in_number else " "


def _without_margins(pages: Sequence[list[Line]], margins: dict[str, str]) -> Iterator[list[Line]]:
    """A header or a footer stands on many pages, with at most a number that rises with them. It joins `margins`."""

    def keys(line: Line, page: int) -> set[object]:
        text, height = _text(line), round(line[0].y / 20)
        numbers = re.finditer(r"\d{1,4}", text)
        counted = ((text[: n.start()], int(n[0]) - page, text[n.end() :]) for n in numbers if n[0].isascii())
        return {*counted, (text, height), (text, height + 1)}

    def outer(lines: list[Line]) -> list[Line]:
        return lines[:_MARGIN_LINES] + lines[-_MARGIN_LINES:]

    seen = Counter(
        key for n, lines in enumerate(pages) for key in set().union(*(keys(line, n) for line in outer(lines)))
    )
    enough = max(2, sum(map(bool, pages)) / 3)  # left and right pages may differ

    def is_margin(line: Line, inner: Line | None, page: int) -> bool:
        count, text = max(seen[key] for key in keys(line, page)), _text(line)
        stands_apart = inner is not None and abs(line[0].y - inner[0].y) > 1.8 * line[0].size
        if _PAGE_NUMBER.fullmatch(text):
            return count > 1 or (stands_apart and re.findall(r"\d+", text)[0] == str(page + 1))
        return count >= enough and stands_apart

    for page, lines in enumerate(pages):
        for name, step in (("header", 1), ("footer", -1)):
            ordered = lines[::step]
            # All its lines repeat, and the last of them stands apart from the page's text.
            repeated = 0
            while (
                repeated < min(_MARGIN_LINES, len(ordered)) and max(seen[k] for k in keys(ordered[repeated], page)) > 1
            ):
                repeated += 1
            depths = range(min(max(repeated, 1), len(ordered)), 0, -1)
            depth = next((d for d in depths if is_margin(ordered[d - 1], next(iter(ordered[d:]), None), page)), 0)
            for line in ordered[:depth]:
                if not _PAGE_NUMBER.fullmatch(text := _text(line)) and _digitless(text) not in map(_digitless, margins):
                    margins[text] = name
            lines = ordered[depth:][::step]
        yield lines


def _text(line: Sequence[Span]) -> str:
    return " ".join(cell.text for cell in line)


def _digitless(text: str) -> str:
    return re.sub(r"\d+", "", text)
