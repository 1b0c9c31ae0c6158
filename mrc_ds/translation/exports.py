"""Which text each line of an export stood for, so that its translation finds that text however the data has changed.

An export is plain lines, as a service wants them, so its order is remembered in the cache, as digests. On another
machine, or for an export of an earlier release, the exported file tells it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

from mrc_ds.system.cache import cache_root
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import read_stored_json, value_digest, write_json
from mrc_ds.system.text import read_text

EXPORT_FORMAT = 1
Order = tuple[str, ...]  # the `line_key` of each exported line


def as_line(text: str) -> str:
    return " ".join(text.split())


def line_key(text: str) -> str:
    return value_digest(as_line(text))[:16]


def remember(texts: Iterable[str]) -> None:
    order = list(map(line_key, texts))
    path = cache_root() / "exports" / f"{len(order)}-{value_digest(order)}.json"
    with suppress(OSError):  # without the cache, the import looks for the exported file
        write_json(path, {"format_version": EXPORT_FORMAT, "lines": order})


def order_in(exported: Path) -> Order:
    return tuple(line_key(line) for line in read_text(exported).splitlines() if line.strip())


def find_order(path: Path, lines: Sequence[str], texts: Sequence[str]) -> Order:
    """The export that `lines`, read from `path`, translate."""
    known, present = {line_key(text): text for text in texts}, tuple(map(line_key, texts))
    orders = dict.fromkeys([*_remembered(len(lines)), *_lying_beside(path)])
    shared = {order: len(known.keys() & order) for order in orders if len(order) == len(lines)}
    most = max(shared.values(), default=0)
    if 2 * most <= min(len(known), len(lines)):
        if len(lines) != len(present):
            return present  # so that the import says how many lines it needs
        raise UserError(
            f"No export of this data was found, so nothing tells which text each line of {path} translates. Name the "
            "exported file with --exported_texts. If that is lost and the data is unchanged, use --export_texts again."
        )
    exported = [order for order, count in shared.items() if count == most]
    rivals = {*exported, present} if len(present) == len(lines) else set(exported)
    for order in rivals:
        if all(_fits_far_better(order, other, lines, known) for other in rivals - {order}):
            return order
    if len(exported) > 1:
        raise UserError(
            f"This data was exported in {len(exported)} different orders, and {path} could translate any of them. "
            "Name the file that was translated with --exported_texts."
        )
    return exported[0]


def _remembered(count: int) -> Iterator[Order]:
    for path in sorted((cache_root() / "exports").glob(f"{count}-*.json")):
        stored = read_stored_json(path)
        check_format(stored.get("format_version"), EXPORT_FORMAT, path)
        yield tuple(stored["lines"])


def _lying_beside(path: Path) -> Iterator[Order]:
    """Each file that by its suffix and size could be the original of `path`."""
    size = path.stat().st_size
    for other in sorted(path.parent.glob(f"*{path.suffix}")):
        with suppress(OSError, UserError):
            if other.is_file() and size / 10 < other.stat().st_size < size * 10 and not other.samefile(path):
                yield order_in(other)


def _fits_far_better(order: Order, other: Order, lines: Sequence[str], known: Mapping[str, str]) -> bool:
    """By the lengths of the lines on which the two orders disagree."""
    disputed = [at for at, pair in enumerate(zip(order, other, strict=True)) if len(known.keys() & pair) == 2]

    def misfit(keys: Order) -> float:
        ratios = {at: math.log(len(lines[at]) / len(known[key])) for at, key in enumerate(keys) if key in known}
        usual = median(ratios.values())
        return sum(abs(ratios[at] - usual) for at in disputed)

    return 1.5 * misfit(order) + 2 < misfit(other)
