"""Lists and objects that a table holds as text in one cell."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_OBJECTS = re.compile(r"""\s*\[?\s*\{\s*['"]\w+['"]\s*:""")
_LISTS = re.compile(r"\[\s*\[\s*\d")
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?""")
_ITEMS = rf"\[\s*+(?:(?:{_ITEM.pattern})[\s,]*+)*+\]"
_LIST = re.compile(_ITEMS)
_ARRAY = re.compile(rf"array\(({_ITEMS})(?:,\s*+dtype=[^()]++)?\)")


def unpack_cell(cell: Any, passage: str = "") -> Any:
    """Reads JSON, and what Python and NumPy print. A cell that is a piece of `passage`, such as [1], stays text."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{")) or text in passage:
        return cell
    is_list = _LIST.fullmatch(text)
    if not is_list and not _OBJECTS.match(text) and not _LISTS.match(text):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=str, strict=False)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if is_list:  # NumPy prints no commas, and Python would join the texts into one
            return [ast.literal_eval(item) for item in _ITEM.findall(text)]
        return ast.literal_eval(_ARRAY.sub(r"\1", text))
    return cell
