"""A question as its file holds it, before any check, and the names that its fields go by."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

_NAMES = {
    "id": "id qid questionid queryid qaid uid guid 编号 編號 序号 序號",
    "question": "question questions query querytext questiontext q 问题 問題 質問",
    "context": "context contexts contexttext passage passagetext paragraph document text content article c "
    "文章 段落 上下文 原文 文本 篇章",
    "answer": "detectedanswers answers answer answertext answerstext a 答案 回答",
    "start": "answerstart answersanswerstart answerstarts start startindex startposition startchar offset 答案位置",
    "title": "title 标题 標題",
}
ALIASES = {role: tuple(names.split()) for role, names in _NAMES.items()}  # the first that a row has is taken


class Malformed(Exception):
    """A record has a shape that no format explains."""


class RawAnswer(NamedTuple):
    text: str
    start: int | None = None  # as the file counts it
    not_given: bool = False  # the file says in words that the passage holds no answer
    by_offsets: bool = False  # the file has no text, so this is whatever stands between its offsets
    by_tags: bool = False  # the file tags the passage's own words, so there is nothing to locate or to trim
    group: int | None = None  # a record's answers of the same group are the parts of one


@dataclass(slots=True)
class Record:
    place: str  # such as "line 7"
    id: Any = None
    question: Any = None
    context: Any = None
    answers: list[RawAnswer] | None = None
    article: str = ""
    domain: str = ""
    written_by: str = ""
    marked_unanswerable: bool = False
    tool: str = ""  # the annotation tool that wrote it, in which each annotation is one answer
    blank: bool = False  # its answer was left empty, and nothing says why
    fault: str | None = None
    label_fault: str | None = None  # matters only where the answers do
    doubt: str | None = None  # a field that speaks against "no answer", and is a fault if no answer was found
    unread: frozenset[str] = frozenset()  # filled fields that may be labels of a kind that we do not know
    keys: tuple[Any, ...] = ()  # of a flat row, for messages
    original: Any = None  # in a parallel corpus: the digest of the texts that this translates
    translation: Mapping[str, Any] | None = None  # in a parallel corpus: how it was made

    @property
    def passage(self) -> str:
        return "" if self.context is None else str(self.context)

    @property
    def says_no_answer(self) -> bool:
        """Of a record with no answer's text: by a flag, a word, the offset -1, or a list that is there and empty."""
        said = (answer.not_given or answer.start == -1 for answer in self.answers or [])
        return self.marked_unanswerable or self.answers == [] or any(said)


@lru_cache(maxsize=1024)
def plain_name(name: object) -> str:
    """`Answer Start`, `answer_start` and `answerStart` are one name."""
    return re.sub(r"[\W_]+", "", str(name)).lower()


class Fields:
    """A JSON object or a table's row, with loose spelling of its keys."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        self.values = {plain_name(key): value for key, value in values.items()}
        self._keys = values.keys()

    def spelling(self, name: str) -> str:
        """How the file writes a plain name."""
        return next((str(key) for key in self._keys if plain_name(key) == name), name)

    def has_texts(self) -> bool:
        return "question" in self and "context" in self

    def name_of(self, role: str) -> str | None:
        for name in ALIASES.get(role) or (role,):
            if name in self.values:
                return name
        return None

    def __contains__(self, role: str) -> bool:
        return self.name_of(role) is not None

    def __getitem__(self, role: str) -> Any:
        return self.values[name] if (name := self.name_of(role)) else None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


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


def as_parts(spans: list[RawAnswer], group: int = 0) -> list[RawAnswer]:
    """The spans as one answer. Each of a record's answers needs another `group`."""
    return [span._replace(group=group) for span in spans] if len(spans) > 1 else spans


def _is_offset_and_text(item: Any) -> bool:
    """As ParsiNLU writes an answer."""
    return isinstance(item, list) and [type(value) for value in item] == [int, str]


def parse_answers(value: Any, start: Any = None) -> list[RawAnswer]:
    """Every way in which the formats write answers: text, lists, objects, and an object of parallel lists."""
    if isinstance(start, list) and not isinstance(value, list | Mapping):
        value = [value] if start or value else []
    if isinstance(value, list):
        value = [{"start": item[0], "text": item[1]} if _is_offset_and_text(item) else item for item in value]
        if any(isinstance(item, list) and len(item) > 1 and isinstance(item[0], int) for item in value):
            raise Malformed("an answer is a list of numbers, where its text or a list of its parts should stand")
        starts = start if isinstance(start, list) and start else [None if start == [] else start] * len(value)
        if not value and not isinstance(start, list) and (as_offset(start) or 0) > 0:
            return [RawAnswer("", as_offset(start))]
        if len(starts) != len(value):
            raise Malformed(f"it has {len(value)} answers but {len(starts)} offsets")
        answers = []
        for number, (item, at) in enumerate(zip(value, starts, strict=True)):
            found = parse_answers(item, at)
            answers += as_parts(found, number) if isinstance(item, list) else found  # as CJRC 2021 writes parts
        return answers
    if not isinstance(value, Mapping):
        if isinstance(value, bool):
            return [RawAnswer("YES" if value else "NO", -1)]
        return [RawAnswer(as_text(value, "answer"), as_offset(start))]
    answer = Fields(value)
    category = answer["answercategory"]  # Haystack
    if category in ("YES", "NO"):
        return [RawAnswer(category, -1)]
    name = "text" if "text" in answer else "answer"
    if category == "NOT_GIVEN":
        if as_text(answer[name], "answer").strip() not in ("", category):
            raise Malformed("it has an answer, but `answer_category` is NOT_GIVEN")
        return [RawAnswer("", not_given=True)]
    if name not in answer:
        raise Malformed(f"an answer has no text, only {', '.join(map(str, value)) or 'an empty object'}")
    return parse_answers(answer[name], answer["start"])


def span_answer(span: Fields, context: str, counts_utf16: bool = False) -> RawAnswer:
    """An annotation tool's span. Its end is exclusive, and its text may be absent."""
    start, end = as_offset(span["start"]), as_offset(span["end"])
    if text := as_text(span["text"], "answer"):
        return RawAnswer(text if text in context else text.replace("\\n", "\n"), start)  # line breaks may be escaped
    if start is None or end is None:
        raise Malformed("a span has neither text nor both offsets")
    if counts_utf16:
        units = context.encode("utf-16-le", "surrogatepass")
        start, end = (len(units[: 2 * offset].decode("utf-16-le", "ignore")) for offset in (start, end))
    if not 0 <= start < end <= len(context):
        raise Malformed(f"the span {start} to {end} lies outside its passage of {len(context)} characters")
    return RawAnswer(context[start:end], start, by_offsets=True)
