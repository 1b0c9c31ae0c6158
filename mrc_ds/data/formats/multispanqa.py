"""MultiSpanQA (Li et al. 2022). Its question and passage are lists of words, and `label` tags each word B, I or O."""

from itertools import accumulate
from typing import Any

from mrc_ds.data.formats.records import Fields, Malformed, RawAnswer, Record, as_parts

_TAGS = ("B", "I", "O")


def is_task(fields: Fields) -> bool:
    """A table that is stored by column has lists here too, but equally long ones. The test set has no `label`."""
    question, context, tags = fields["question"], fields["context"], fields["label"]
    if not _is_words(question) or not _is_words(context) or "answer" in fields:
        return False
    if tags is None and any(" " in word for word in context):  # these are passages
        return False
    return len(question) != len(context) or (isinstance(tags, list) and all(tag in _TAGS for tag in tags))


def _is_words(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(word, str) for word in value)


def fill(record: Record, task: Fields) -> None:
    """The passage is its words joined by single spaces. As in the official scorer, an I after an O begins a part."""
    words, tags = task["context"], task["label"]
    record.question, record.context = " ".join(task["question"]), " ".join(words)
    if tags is None:
        return
    if not isinstance(tags, list) or len(tags) != len(words) or any(tag not in _TAGS for tag in tags):
        raise Malformed(f"`label` must have one of the tags B, I and O for each of the passage's {len(words)} words")
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    spans: list[list[int]] = []
    for word, start, tag, before in zip(words, starts, tags, ["O", *tags], strict=False):
        if tag == "I" and before != "O":
            spans[-1][1] = start + len(word)
        elif tag != "O":
            spans.append([start, start + len(word)])
    record.answers = as_parts([RawAnswer(record.passage[start:end], start, by_tags=True) for start, end in spans])
