"""A question as its file holds it, before any check, and the names that its fields go by."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

_ALIASES = {
    "id": "id qid questionid queryid qaid uid 编号 編號 序号 序號",
    "question": "question questions query querytext questiontext q 问题 問題 質問",
    "context": "context contexts contexttext passage passagetext paragraph document text content article c "
    "文章 段落 上下文 原文 文本 篇章",
    "answer": "detectedanswers answers answer answertext answerstext a 答案 回答",
    "start": "answerstart answersanswerstart answerstarts start startindex startposition startchar offset 答案位置",
    "title": "title 标题 標題",
}


class Malformed(Exception):
    """A record has a shape that no format explains."""


class RawAnswer(NamedTuple):
    text: str
    start: int | None = None  # as the file counts it


@dataclass(slots=True)
class Record:
    place: str  # such as "line 7"
    id: Any = None
    question: Any = None
    context: Any = None
    answers: list[RawAnswer] | None = None
    article: str = ""
    domain: str = ""
    marked_unanswerable: bool = False
    fault: str | None = None


@lru_cache(maxsize=1024)
def plain_name(name: object) -> str:
    """`Answer Start`, `answer_start` and `answerStart` are one name."""
    return re.sub(r"[\W_]+", "", str(name)).lower()


class Fields:
    """A JSON object or a table's row, with loose spelling of its keys."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        self.values = {plain_name(key): value for key, value in values.items()}

    def name_of(self, role: str) -> str | None:
        return next((name for name in _ALIASES.get(role, role).split() if name in self.values), None)

    def __contains__(self, role: str) -> bool:
        return self.name_of(role) is not None

    def __getitem__(self, role: str) -> Any:
        return self.values.get(self.name_of(role) or "")


def as_text(value: Any, what: str) -> str:
    """Numbers and booleans are text too: spreadsheets and JSON writers turn `1987` into one."""
    if value is None:
        return ""
    if isinstance(value, Mapping | list | tuple | bytes):
        raise Malformed(f"the {what} is a {type(value).__name__}, not text")
    return str(value)


def as_offset(value: Any) -> int | None:
    text = as_text(value, "offset").strip()
    if text.lower() in ("", "nan", "none", "null", "na", "n/a", "-"):
        return None
    digits = re.sub(r"(?<=\d)[,.'’\s](?=\d{3}\b)", "", text).replace(",", ".")  # 1,234 and 12,0
    with suppress(ValueError):
        if float(digits).is_integer():
            return int(float(digits))
    raise Malformed(f"the offset {text[:40]!r} is not a whole number")


def parse_answers(value: Any, start: Any = None) -> list[RawAnswer]:
    """Every way in which the formats write answers: text, lists, objects, and an object of parallel lists."""
    if isinstance(value, list):
        starts = start if isinstance(start, list) else [start] * len(value)
        if len(starts) != len(value):
            raise Malformed(f"it has {len(value)} answers but {len(starts)} offsets")
        return [answer for item, at in zip(value, starts, strict=True) for answer in parse_answers(item, at)]
    if not isinstance(value, Mapping):
        if isinstance(value, bool):
            return [RawAnswer("YES" if value else "NO", -1)]
        return [RawAnswer(as_text(value, "answer"), as_offset(start))]
    answer = Fields(value)
    if answer["answercategory"] in ("YES", "NO"):  # Haystack
        return [RawAnswer(answer["answercategory"], -1)]
    if answer["answercategory"] == "NOT_GIVEN":
        return [RawAnswer("")]
    if "text" not in answer and "answer" not in answer:
        raise Malformed(f"an answer has no text, only {', '.join(map(str, value)) or 'an empty object'}")
    return parse_answers(answer["text"] if "text" in answer else answer["answer"], answer["start"])


def unpack_cell(cell: str) -> Any:
    """A table's cell may hold the `answers` object of the `datasets` layout, as JSON or as Python prints it."""
    if re.match(r"""\s*\[?\s*\{\s*['"](text|answer_start)['"]\s*:""", cell):
        import ast

        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(re.sub(r"array\((\[.*?\])(?:,\s*dtype=[^)]+)?\)", r"\1", cell, flags=re.DOTALL))
    return cell
