"""Plain tables for a terminal or a log. They are valid Markdown too."""

from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return tabulate(rows, header, tablefmt="github", disable_numparse=True)


def score_cells(metrics: Mapping[str, Any]) -> list[str]:
    """EM and F1, or dashes where there are none."""
    return [f"{metrics[key]:.2f}" if key in metrics else "-" for key in ("exact_match", "f1")]
