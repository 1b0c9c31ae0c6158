"""JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mrc_ds.system.errors import UserError

MAX_DEPTH = 64
# Decimals stay as they were written, so that the answer 3.10 is not read as 3.1.
_DECODER = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None, strict=False)
_VALUE_START = re.compile(r"[^\s\ufeff\x1a]")


def json_values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Each top-level value with its place: nothing for a single document, else its line."""
    position, line, counted = 0, 1, 0
    while start := _VALUE_START.search(text, position):
        line += text.count("\n", counted, start.start())
        counted, first = start.start(), position == 0
        try:
            value, position = _DECODER.raw_decode(text, start.start())
            _check_depth(value)
        except RecursionError:
            raise UserError(f"{path}, line {line}: the JSON nests deeper than the limit of {MAX_DEPTH}.") from None
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at") if _VALUE_START.search(text, error.pos) else "the file is cut short"
            raise UserError(f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {cause}.") from None
        except ValueError as error:  # a number of thousands of digits
            raise UserError(f"{path}, line {line}: not valid JSON: {error}.") from None
        yield ("" if first and not _VALUE_START.search(text, position) else f"line {line}"), value


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nests:
            return
        level = [child for nest in nests for child in nest]
    raise RecursionError
