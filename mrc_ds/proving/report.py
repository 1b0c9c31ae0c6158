"""What `mrc-ds prove` has found, as a table to paste into a bug report."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from mrc_ds.runs.tables import table

# By whether there is a GPU, the shape and the contender: the least speed over the usual and the best peer's, the
# least speed of prediction, and the most memory over the usual peer's. Those for a GPU were set for an H200.
TARGETS: dict[tuple[bool, str, str], dict[str, float]] = {
    (True, "base", "esp"): {"usual": 4, "best": 1.7, "predict": 3},
    (True, "large", "esp"): {"usual": 1.9, "best": 1.2, "memory_gib": 0.8, "reserved_gib": 1},
    (False, "small", "span"): {"best": 2.4},
    (False, "modernbert", "span"): {"best": 1.3},
}


class Row(NamedTuple):
    name: str
    result: Literal["pass", "fail", "skip", "missed", "measured"]  # `missed` is a target of speed or memory
    ratio: float | None = None
    detail: str = ""
    figures: dict[str, Any] | None = None  # of a contender, with its `shape` and `contender`


def against(name: str, ratio: float, target: float | None, detail: str, *, at_most: bool = False) -> Row:
    if target is None:
        return Row(name, "measured", ratio, detail)
    reached = ratio <= target if at_most else ratio >= target
    return Row(name, "pass" if reached else "missed", ratio, f"target {'≤' if at_most else '≥'} {target:g}; {detail}")


def comparisons(rows: Sequence[Row], gpu: bool) -> list[Row]:
    """Each of our contenders over the peers that have been measured on the same shape."""
    measured = {(row.figures["shape"], row.figures["contender"]): row.figures for row in rows if row.figures}

    def speed(figures: Mapping[str, Any]) -> float:
        return float(statistics.median(figures["windows_per_second"]))

    found = []
    for (shape, contender), ours in measured.items():
        if contender.startswith("peer"):
            continue
        name, targets = f"{shape} {contender}", TARGETS.get((gpu, shape, contender), {})
        if usual := measured.get((shape, "peer-deepspeed")):
            found.append(against(f"{name}: speed", speed(ours) / speed(usual), targets.get("usual"), "usual peer"))
            for key, label in (("memory_gib", "allocated"), ("reserved_gib", "reserved")):
                if key in targets:
                    ratio = ours[key] / usual[key]
                    found.append(against(f"{name}: memory {label}", ratio, targets[key], "usual peer", at_most=True))
        if peers := [measured[shape, peer] for peer in ("peer", "peer-compiled") if (shape, peer) in measured]:
            # Until both are in, the best peer is not known, and no target counts as reached.
            label, known = ("best peer", targets) if len(peers) == 2 else (f"{peers[0]['contender']} alone", {})
            found.append(against(f"{name}: speed", speed(ours) / max(map(speed, peers)), known.get("best"), label))
            if "predict" in targets:
                ratio = min(peer["predict"] for peer in peers) / ours["predict"]
                found.append(against(f"{name}: from file to answers", ratio, known.get("predict"), label))
    return found


def _cell(text: str) -> str:
    """Another library's message stays text, and in its cell."""
    return "".join(f"\\{mark}" if mark in "\\|<[`*" else mark for mark in " ".join(text.split()))


def report(machine: Mapping[str, str], rows: Sequence[Row], to_do: Sequence[str], gpu: bool) -> str:
    rows = [*rows, *comparisons(rows, gpu)]
    cells = [[_cell(r.name), r.result, f"{r.ratio:.2f}" if r.ratio else "", _cell(r.detail)] for r in rows]
    counts = ", ".join(f"{count} {result}" for result, count in Counter(row.result for row in rows).items())
    parts = [
        "# mrc-ds prove",
        "; ".join(f"{name} {value}" for name, value in machine.items()),
        table(["check", "result", "ratio", "detail"], cells),
        f"Rows: {counts or 'none'}.",
        *([f"Still to run: {', '.join(to_do)}. The same command goes on."] if to_do else []),
    ]
    return "\n\n".join(parts) + "\n"
