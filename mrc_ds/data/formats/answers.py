"""A question's answers, held against every other field that speaks of them."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from mrc_ds.data.formats.cells import unpack_cell
from mrc_ds.data.formats.records import (
    Fields,
    Malformed,
    RawAnswer,
    Record,
    as_list,
    as_offset,
    as_parts,
    as_text,
    parse_answers,
    plain_name,
)

UNLABELLED = "unlabelled"  # as the value of `is_impossible`, since an empty cell of a table means no answer
# Each flag, and the value with which it says that the passage holds no answer.
_FLAGS = dict.fromkeys(("isimpossible", "impossible", "unanswerable", "isunanswerable", "noanswer"), True)
_FLAGS |= dict.fromkeys(("answerable", "isanswerable", "hasanswer"), False)
_TRUTH = dict.fromkeys(("true", "t", "1", "1.0", "yes", "y", "x", "wahr", "vrai", "verdadero", "是"), True)
_TRUTH |= dict.fromkeys(("false", "f", "0", "0.0", "no", "n", "falsch", "faux", "falso", "否"), False)
_COUNT = re.compile(r"[0-9]{1,9}(\.0)?")
_FURTHER_ANSWER = re.compile(r"(?:answers?|answertext|答案)(\d+)")
_LIKE_AN_ANSWER = re.compile(r"(?!plausible|noanswer|hasanswer).*(answers?|answers?text|spans?|labels?|答案)")


def fill_answers(record: Record, fields: Fields, *, trust_flag: bool = True) -> None:
    """CJRC's `is_impossible` is often wrong, so it is read without `trust_flag`."""
    if verdict := _bioasq_verdict(fields):
        record.answers = [RawAnswer(verdict, -1)]
        return
    answers = _in_stated_parts(_answers(fields, record.passage), fields)
    if fields["isimpossible"] == UNLABELLED and not any_text(answers):
        return
    if not any_text(answers) and answers is not None:
        record.doubt = _sign_of_an_answer(fields, answers, record.passage)
    # CJRC's way to say "no answer" is an empty text.
    record.answers = [] if answers and not trust_flag and not any_text(answers) else answers
    if trust_flag or not any_text(answers):
        obey_flags(record, fields)
    if not trust_flag or any(answer.not_given for answer in answers or []):
        record.doubt = None


def _bioasq_verdict(fields: Fields) -> str | None:
    """In BioASQ's yes / no files, `answers` is the bare word, and `is_impossible` only repeats it."""
    word, flag = fields.values.get("answers"), _TRUTH.get(str(fields["isimpossible"]).strip().lower())
    if (
        isinstance(word, str)
        and "start" not in fields
        and (word.strip().lower(), flag) in (("yes", False), ("no", True))
    ):
        return word.strip().upper()
    return None


def any_text(answers: list[RawAnswer] | None) -> bool:
    return any(answer.text.strip() for answer in answers or [])


def obey_flags(record: Record, fields: Fields) -> None:
    """Holds the record's answers against `is_impossible` and its like."""
    for name, says_none in _FLAGS.items():
        value = as_text(fields.values.get(name), "flag").strip().lower()
        if value in ("", "nan", "null", "none", "na", "n/a", "-"):
            continue
        if value not in _TRUTH:
            raise Malformed(f"`{fields.spelling(name)}` is {value[:40]!r}, neither true nor false")
        flag = f"`{fields.spelling(name)}` is {value}"
        if _TRUTH[value] != says_none:
            record.doubt = f"its answer is empty, but {flag}"
        elif any_text(record.answers) and "guid" not in fields.values:  # KLUE gives a plausible wrong answer there
            raise Malformed(f"it has an answer, but {flag}")
        else:
            record.answers, record.marked_unanswerable, record.doubt = [], True, None


def _answers(fields: Fields, context: str) -> list[RawAnswer] | None:
    if "detectedanswers" in fields:
        return _mrqa_answers(fields, context)
    name, start = fields.name_of("answer"), unpack_cell(fields["start"])
    if name is None and "start" in fields and "text" in fields.values and fields.name_of("context") != "text":
        name = "text"  # Haystack's CSV
    answers = None
    if name and (fields.values[name] is not None or name != "answers"):
        value = unpack_cell(fields.values[name], context)
        answers = parse_answers({"text": value, "start": start, "answercategory": fields["answercategory"]})
    numbered = [(name, match[1]) for name in fields.values if (match := _FURTHER_ANSWER.fullmatch(name))]
    if not numbered:
        return answers
    for name, number in numbered:
        start = fields.values.get(f"answerstart{number}", fields.values.get(f"answer{number}start"))
        answers = (answers or []) + parse_answers(fields.values[name], start)
    answers = answers or []
    return [answer for answer in answers if answer.text.strip() or answer.start is not None] or answers[:1]


def _in_stated_parts(answers: list[RawAnswer] | None, fields: Fields) -> list[RawAnswer] | None:
    """`answer_parts` says how many of the answers in a row make up each one, as a list or as `2 1` in a cell."""
    stated = unpack_cell(fields["answerparts"])
    words = stated.split() if isinstance(stated, str) else [str(count) for count in as_list(stated)]
    if not answers or not any_text(answers) or not words or not all(map(_COUNT.fullmatch, words)):
        return answers  # a field of that name that holds anything else is the user's own
    counts = [int(float(word)) for word in words]
    if min(counts) < 1 or sum(counts) != len(answers):
        raise Malformed(f"`{fields.spelling('answerparts')}` is {str(stated)[:40]}, but it lists {len(answers)} spans")
    rest = iter(answers)
    return [part for group, count in enumerate(counts) for part in as_parts(list(islice(rest, count)), group)]


def _sign_of_an_answer(fields: Fields, answers: list[RawAnswer], context: str) -> str | None:
    """Why an empty answer may not mean that the passage holds none."""
    if start := next((answer.start for answer in answers if (answer.start or 0) > 0), None):
        return f"its answer is empty, but has the offset {start}"
    for name, value in fields.values.items():
        if name != fields.name_of("answer") and _LIKE_AN_ANSWER.fullmatch(name) and _holds_an_answer(value, context):
            other = fields.spelling(name)
            return f"its answer is empty, but `{other}` is not; if that is the answer, pass --columns answer={other}"
    return None


def _holds_an_answer(value: Any, context: str) -> bool:
    value = unpack_cell(value, context)
    if isinstance(value, Mapping):
        spanned = isinstance(value.get("end"), int) and value["end"] > 0
        return spanned or any(_holds_an_answer(part, context) for part in value.values())
    if isinstance(value, list):
        return any(_holds_an_answer(part, context) for part in value)
    text = value.strip() if isinstance(value, str) else ""
    return len(text) > 1 and (text in context or plain_name(text[:9]) in ("yes", "no"))


def _mrqa_answers(fields: Fields, context: str) -> list[RawAnswer]:
    """The detected spans, whose ends are inclusive, then the accepted answers, which need not be in the passage."""
    answers = []
    try:
        spans = _detected_spans(unpack_cell(fields["detectedanswers"]))
    except (AttributeError, TypeError, LookupError, ValueError):
        raise Malformed("a detected answer has no `char_spans`") from None
    for text, start, end in spans:
        piece = context[start : end + 1]
        # MRQA matched without case, punctuation or articles. A span that is not the text even so is not trusted.
        inside, wanted = _letters(piece), _letters(text)
        matches = inside and (wanted in inside or (inside in wanted and text not in context))
        answers.append(RawAnswer(piece if matches else text, start))
    found = {tuple(answer.text.split()) for answer in answers}
    accepted = parse_answers(unpack_cell(fields.values.get("answers"), context) or [])
    return answers + [RawAnswer(answer.text, -1) for answer in accepted if tuple(answer.text.split()) not in found]


def _detected_spans(detected: Any) -> list[tuple[str, int, int]]:
    if isinstance(detected, Mapping) and isinstance(Fields(detected)["text"], list):  # the Hub's parallel lists
        pairs = list(zip(Fields(detected)["text"], Fields(detected)["charspans"], strict=True))
    else:
        pairs = [(Fields(answer)["text"], Fields(answer)["charspans"]) for answer in as_list(detected)]
    found = []
    for text, spans in pairs:
        places = zip(spans["start"], spans["end"], strict=True) if isinstance(spans, Mapping) else spans
        offsets = [(as_offset(start), as_offset(end)) for start, end in places]
        whole = [
            (as_text(text, "answer"), start, end) for start, end in offsets if start is not None and end is not None
        ]
        if not whole:
            raise ValueError
        found += whole
    return found


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))
