"""Windows in an Arrow file, which `datasets` maps into memory and every rank shares."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from datasets.arrow_writer import ArrowWriter

from mrc_ds.data.examples import Example, Kind
from mrc_ds.data.windows.windower import Labeller, Source, Window, Windower

_WINDOWS_AT_ONCE = 1000
_INTEGERS, _TYPES = pa.list_(pa.int32()), pa.list_(pa.int8())
_ARRAYS = dict.fromkeys(("ids", "segments", "char_starts", "char_ends"), _INTEGERS) | {"types": _TYPES}
_NUMBERS = ("example", "passage_start", "start", "end", "kind", "first_token", "labelled")
_VALUES = (*_NUMBERS, "language")
_SOURCES = {"language": pa.string(), "ids": _INTEGERS, "types": _TYPES, "segments": _INTEGERS, "labels": _INTEGERS}
_SCHEMA = pa.schema(
    _ARRAYS
    | dict.fromkeys([*_NUMBERS, "tokens"], pa.int32())
    | {"language": pa.string(), "label_names": pa.list_(pa.string()), "labels": pa.list_(pa.list_(pa.float32()))}
    | {f"source_{name}": pa.list_(kind) for name, kind in _SOURCES.items()}
)


def write_windows(path: Path, windows: Iterable[Window]) -> None:
    stream = iter(windows)
    with ArrowWriter(schema=_SCHEMA, path=str(path)) as writer:
        while chunk := list(islice(stream, _WINDOWS_AT_ONCE)):
            columns = {name: [getattr(window, name) for window in chunk] for name in (*_ARRAYS, *_VALUES, "tokens")}
            columns["label_names"] = [list(window.labels) for window in chunk]
            columns["labels"] = [list(window.labels.values()) for window in chunk]
            for name in _SOURCES:
                columns[f"source_{name}"] = [[getattr(source, name) for source in window.sources] for window in chunk]
            writer.write_table(pa.table(columns, schema=_SCHEMA))
        writer.finalize()


def write_evaluation(examples: list[Example], windower: Windower, carries: bool, folder: Path) -> dict[str, Any]:
    write_windows(folder / "windows.arrow", windower.cut(examples, answer_translations=carries))
    return {}


def write_training(
    examples: list[Example],
    windower: Windower,
    answers_only: bool,
    folder: Path,
    *,
    with_offsets: bool = False,
    labeller: Labeller | None = None,
) -> dict[str, Any]:
    """The tokens' offsets would more than double the file, so they are kept only for a technique that reads them."""
    count = 0

    def windows() -> Iterator[Window]:
        nonlocal count
        for window in windower.cut(examples, labeller=labeller):
            if not answers_only or window.kind == Kind.SPAN or examples[window.example].kind is not Kind.SPAN:
                count += 1
                kept = slice(None if with_offsets else 0)
                window.labelled = int(examples[window.example].references is not None)
                yield replace(window, char_starts=window.char_starts[kept], char_ends=window.char_ends[kept])

    write_windows(folder / "train.arrow", windows())
    return {"windows": count}


class WindowStore:
    def __init__(self, path: Path) -> None:
        self._rows = Dataset.from_file(str(path)).with_format("arrow")
        self.tokens: np.ndarray = self._rows.data.column("tokens").to_numpy()
        self.examples: np.ndarray = self._rows.data.column("example").to_numpy()

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, indices: Sequence[int]) -> list[Window]:
        if not len(indices):
            return []
        table = self._rows[[int(index) for index in indices]]
        columns = {name: [row.values.to_numpy() for row in table[name]] for name in _ARRAYS}
        columns |= {name: table[name].to_pylist() for name in _VALUES}
        columns["labels"] = [
            {name: row.values.to_numpy() for name, row in zip(names, rows, strict=True)}
            for names, rows in zip(table["label_names"].to_pylist(), table["labels"], strict=True)
        ]
        columns["sources"] = [
            tuple(
                Source(language.as_py(), *(array.values.to_numpy() for array in arrays))
                for language, *arrays in zip(*row, strict=True)
            )
            for row in zip(*(table[f"source_{name}"] for name in _SOURCES), strict=True)
        ]
        return [Window(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
