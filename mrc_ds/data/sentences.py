"""Cuts a text into sentences. sentencex does most of it, and this mends where it cuts too little or too much."""

import re
from collections.abc import Iterator
from itertools import pairwise

import langcodes
import sentencex

_SPLIT_AT_ONCE = 5000  # characters: sentencex takes quadratic time

# sentencex takes a digit or a small letter after a wide stop for a sign that the sentence goes on. It also cuts nothing
# within a quotation, however many sentences that has, and does not know Khmer's stop.
_WIDE_STOP = re.compile(r"[。｡！？។៕]+(?:[”’」』]*(?=\s*[\dA-Za-z])|(?=\s*[\w“‘「『《]))")
_BRACKETED = re.compile(
    r"[（(][^（()）]{0,100}[）)]|《[^《》]{0,100}》|〈[^〈〉]{0,100}〉|[“「『][^“「『”」』。]{0,30}[”」』]"
)
_STOP_ENDING_TITLE = re.compile(r"[！？!?](?=[！？!?]*[》〉])")
# No sentence starts with a comma, a closing mark or Japanese's particle of quotation, and none is only punctuation.
_GOES_ON = re.compile(r"\s*[，、；）》〉」』]|(?<=[」』])(?:と|って)|\W*$")

# In German and other languages that write ordinals with a full stop, sentencex never cuts before a digit.
_DIGIT_AFTER_WORD = re.compile(r"(?:(?<=[^\W\d]{4}\. )|(?<=[“”»]\. ))\d")

# Thai and Lao end a sentence with a space, and use full stops only to abbreviate. A space also stands around names,
# numbers and the items of a list, which are short, and beside the words that join clauses.
_LETTER = "[\u0e01-\u0e4e\u0e81-\u0ece]"
_ABBREVIATING_STOP = re.compile(rf"(?<={_LETTER})\.")
_SPACE_BEFORE_CLAUSE = re.compile(rf"(?<={_LETTER})\s+(?={_LETTER}{{12}})")
_JOINS_BACKWARDS = ("และ", "หรือ", "ซึ่ง", "ที่", "เพื่อ", "โดย", "ของ", "กับ", "จึง", "ว่า", "คือ", "ได้แก่", "เช่น", "ແລະ", "ຫຼື")
_JOINS_FORWARDS = ("และ", "หรือ", "โดย", "ของ", "กับ", "ว่า", "คือ", "ได้แก่", "เช่น", "ชื่อ", "ๆ", "ແລະ", "ຫຼື")
_SHORTEST_THAI_SENTENCE = 20  # characters


def sentences(text: str, language: str) -> list[str]:
    """Together they hold all of the text but its white space. `language` may be a model's code, such as deu_Latn."""
    if len(text) > _SPLIT_AT_ONCE:
        return [sentence for half in halves(text) for sentence in sentences(half, language)]
    sheltered = {at for match in _BRACKETED.finditer(text) for at in range(match.start() + 1, match.end())}
    cuts = {*_library_cuts(text, language), *(m.end() for m in _WIDE_STOP.finditer(text) if m.end() not in sheltered)}
    found: list[str] = []
    for start, end in pairwise(sorted({0, *cuts, len(text)})):
        if found and _GOES_ON.match(text, start, end):
            found[-1] += text[start:end]
        else:
            found.append(text[start:end])
    return [part.strip() for sentence in found for part in _at_thai_spaces(sentence) if part.strip()]


def sentence_spans(text: str, language: str) -> Iterator[tuple[int, int]]:
    """Where each of the `sentences` starts and ends."""
    end = 0
    for sentence in sentences(text, language):
        start = text.index(sentence, end)
        yield start, (end := start + len(sentence))


def sentence_ends(text: str) -> list[int]:
    """From 0 on. The text's language is not known, and half a sentence may say the opposite of the whole.

    So a full stop must end one by the rules of English, with its abbreviations, and of German, with its ordinals.
    """
    english, german = ({end for _, end in sentence_spans(text, language)} for language in ("en", "de"))
    return sorted({0, len(text), *(english & german), *(blank.start() for blank in re.finditer("\n\n", text))})


def _library_cuts(text: str, language: str) -> Iterator[int]:
    """sentencex reads a copy of the same length, without the characters that mislead it."""
    code = re.split("[-_]", language)[0]
    code = (langcodes.get(code).language or code) if langcodes.tag_is_valid(code) else code
    masked = _DIGIT_AFTER_WORD.sub("X", _ABBREVIATING_STOP.sub("x", text))
    masked = _STOP_ENDING_TITLE.sub("x", masked)
    masked = re.sub(r"[^\S\n\r]", " ", masked)  # it panics at a no-break or wide space before a full stop
    at = 0
    for sentence in sentencex.segment(code, masked):
        at = masked.index(sentence.strip(), at) + len(sentence.strip())
        yield at


def _at_thai_spaces(text: str) -> Iterator[str]:
    start = 0
    for space in _SPACE_BEFORE_CLAUSE.finditer(text):
        joined = text.endswith(_JOINS_FORWARDS, 0, space.start()) or text.startswith(_JOINS_BACKWARDS, space.end())
        if space.start() - start >= _SHORTEST_THAI_SENTENCE and not joined:
            yield text[start : space.start()]
            start = space.end()
    yield text[start:]


def halves(text: str) -> tuple[str, str]:
    """Cuts near the middle: after a sentence, else after a comma or the like, else at a space, else anywhere."""
    middle = len(text) // 2
    for pattern in (r"[.?!]\s|[。？！]", r"[,;:]\s|[，；：、،]", r"\s"):
        cuts = [match.end() for match in re.finditer(pattern, text) if abs(match.end() - middle) < len(text) / 3]
        if cuts:
            middle = min(cuts, key=lambda cut: abs(cut - len(text) // 2))
            break
    return text[:middle].strip(), text[middle:].strip()
