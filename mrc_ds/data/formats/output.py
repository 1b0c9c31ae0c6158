"""Writes examples in the format that a file's name promises. Each of them reads back as the same examples."""

import codecs
import csv
import gzip
import io
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

from mrc_ds.data.examples import Example, any_has_parts
from mrc_ds.data.formats.answers import UNLABELLED
from mrc_ds.data.formats.sheets import CELL_LENGTH, SHEET_ROWS, fits_a_cell, is_formula, write_workbook
from mrc_ds.data.formats.tables import ESCAPED_COLUMNS
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import json_line, written_aside

_OTHER_FORMATS = re.compile(r"\.(xls[bm]?|ods|docx?|pdf|html?|xml|ya?ml|arrow|feather|pkl|zip|tar|tgz|bz2|xz|zst|7z)")

Writer = Callable[[IO[bytes], Sequence[Example]], None]


def writer_for(path: Path) -> Writer:
    """If the name promises no format, that of JSON Lines."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if _OTHER_FORMATS.fullmatch(suffix):
        raise UserError(f"{path}: mrc-ds cannot write {suffix}. End the name in {', '.join(_WRITERS)}, or add .gz.")
    return _WRITERS.get(suffix, _json_lines)


def write_examples(path: Path, examples: Sequence[Example]) -> None:
    write = writer_for(path)
    with written_aside(path) as aside, aside.open("wb") as file:
        if path.name.lower().endswith(".gz"):
            write(buffer := io.BytesIO(), examples)
            file.write(gzip.compress(buffer.getvalue(), mtime=0))
        else:
            write(file, examples)


def _rows(examples: Sequence[Example]) -> list[dict[str, Any]]:
    """A file with only empty answers would be read as not labelled, so such a file says what it means."""
    flag = {} if any(example.references for example in examples) else {"is_impossible": True}
    return [example.to_row() | (flag if example.references == () else {}) for example in examples]


def _json_lines(file: IO[bytes], examples: Sequence[Example]) -> None:
    file.writelines(json_line(row).encode() for row in _rows(examples))


def _json(file: IO[bytes], examples: Sequence[Example]) -> None:
    file.write(("[\n" + ",\n".join(json_line(row).rstrip() for row in _rows(examples)) + "\n]\n").encode())


def _parquet(file: IO[bytes], examples: Sequence[Example]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = _rows(examples)
    names = dict.fromkeys(name for row in rows for name in row)
    pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), file)


def _table(examples: Sequence[Example]) -> tuple[list[str], list[dict[str, Any]]]:
    """The header and the rows, with two columns for each answer."""
    header = ["id", "question", "context"]
    labelled = [example.references for example in examples if example.references is not None]
    endings = ["", *(f"_{number + 1}" for number in range(1, max(map(len, labelled), default=0)))]
    if labelled:
        header += [f"{name}{ending}" for ending in endings for name in ("answer", "answer_start")]
        header += ["answer_parts"] * any_has_parts(examples)
        header += ["is_impossible"] * any(not example.references for example in examples)
    header += ["title"] * any(example.article for example in examples)
    header += ["domain"] * any(example.domain for example in examples)
    header += ["written_by"] * any(example.written_by for example in examples)
    rows = []
    for example in examples:
        row = example.to_row()
        for ending, reference in zip(endings, example.references or (), strict=False):
            row |= {f"answer{ending}": reference.text, f"answer_start{ending}": reference.start}
        row["answer_parts"] = " ".join(map(str, row.get("answer_parts", ())))
        row["is_impossible"] = UNLABELLED if example.references is None else str(not example.references).lower()
        rows.append({name: row.get(name, "") for name in header})
    return header, rows


def _separated(separator: str, file: IO[bytes], examples: Sequence[Example]) -> None:
    """An apostrophe keeps a spreadsheet from running a cell as a formula. One more column says where we put one."""
    header, rows = _table(examples)
    for row in rows:
        if formulas := [name for name, cell in row.items() if is_formula(cell)]:
            row |= {name: f"'{row[name]}" for name in formulas} | {ESCAPED_COLUMNS: " ".join(formulas)}
    header += [ESCAPED_COLUMNS] * any(ESCAPED_COLUMNS in row for row in rows)
    text = codecs.getwriter("utf-8-sig")(file)  # without the mark, Excel takes a local encoding
    text.write(separator.join(header) + "\r\n")
    csv.DictWriter(text, header, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)


def _workbook(file: IO[bytes], examples: Sequence[Example]) -> None:
    if len(examples) > SHEET_ROWS:
        raise UserError(f"A sheet holds {SHEET_ROWS:,} questions, not {len(examples):,}. Write .csv or .jsonl.")
    header, rows = _table(examples)
    for row in rows:
        for name, value in row.items():
            if isinstance(value, str) and not fits_a_cell(value):
                raise UserError(
                    f"The {name} of question {row['id'][:80]} is longer than the {CELL_LENGTH:,} characters "
                    "that a cell of a workbook holds. Write .csv or .jsonl."
                )
    write_workbook(file, [header, *(list(row.values()) for row in rows)])


_WRITERS: dict[str, Writer] = {
    ".jsonl": _json_lines,
    ".json": _json,
    ".csv": partial(_separated, ","),
    ".tsv": partial(_separated, "\t"),
    ".xlsx": _workbook,
    ".parquet": _parquet,
}
