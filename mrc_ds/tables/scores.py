"""`mrc-ds evaluate GOLD TABLE --questions`: precision, recall and F1 over pairs of column and value."""

from collections import Counter
from pathlib import Path
from typing import Any

from mrc_ds.system.errors import UserError
from mrc_ds.tables.columns import Column, read_columns
from mrc_ds.tables.corrections import Corrections
from mrc_ds.tables.labels import open_labelled
from mrc_ds.tables.sheets import Sheet
from mrc_ds.tables.values import key_of, parts_of


def score_table(gold: Path, table: Path, questions: Path, encoding: str | None) -> dict[str, Any]:
    """Of the cells that are labels in `gold`. A row that the table lacks counts as blank."""
    columns = read_columns(questions)
    truth, filled = open_labelled(gold, columns, encoding), Corrections(Sheet(table, encoding), columns)
    if lacking := [column.name for column in columns if not filled.sheet.has(column.name)]:
        raise UserError(f"{table} has no column {lacking[0]}. Fill it with these questions.")
    files = [file for file in truth.sheet.rows if any(truth.is_label(file, column) for column in columns)]
    if filled.sheet.rows.keys().isdisjoint(files):
        raise UserError(f"{table} has a row for none of the documents of {gold}, such as {files[0]}.")
    counts: dict[str, Counter[str]] = {column.name: Counter() for column in columns}
    for file, column in ((file, column) for file in files for column in columns if truth.is_label(file, column)):
        try:
            wanted = {key_of(value, column) for value in truth.values(file, column)}
        except UserError as error:
            raise UserError(f"{gold}, the row of {file}: {error}.") from None
        given = _keys(filled, file, column)
        counts[column.name].update(gold=len(wanted), predicted=len(given), right=len(wanted & given))
    return {
        **_scores(sum(counts.values(), Counter())),
        "documents": len(files),
        "missing": sum(file not in filled.sheet.rows for file in files),
        "columns": {name: _scores(own) for name, own in counts.items()},
    }


def _keys(table: Corrections, file: str, column: Column) -> set[str]:
    """A cell that is flagged, or is not of its type, holds wrong values."""
    try:
        return {key_of(value, column) for value in table.values(file, column)}
    except UserError:
        return {f"?{part}" for part in parts_of(table.sheet.cell(file, column.name), column)}


def _scores(counts: Counter[str]) -> dict[str, Any]:
    """Where neither side has a value, nothing is wrong."""
    right, predicted, gold = counts["right"], counts["predicted"], counts["gold"]
    if not predicted and not gold:
        return {"precision": 100.0, "recall": 100.0, "f1": 100.0, "values": 0}
    shares = {
        "precision": right / max(predicted, 1),
        "recall": right / max(gold, 1),
        "f1": 2 * right / (predicted + gold),
    }
    return {name: 100 * share for name, share in shares.items()} | {"values": gold}
