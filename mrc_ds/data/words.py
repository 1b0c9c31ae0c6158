"""Where words begin and end. In a script without spaces, that may be anywhere."""

import re
import unicodedata
from enum import IntEnum

KANA = "\u3040-\u30ff\uff66-\uff9f"
# With Han, Thai, Lao, Tibetan, Burmese and Khmer.
UNSPACED = f"\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f{KANA}\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
_UNSPACED = re.compile(f"[{UNSPACED}]")
_DIGITS_AND_MARKS = re.compile(r"\d+(?:[.,．]\d+)*")  # a number, but also a date such as 5.3.1987, or a list
_NUMBER = re.compile(r"\d+[.．]\d+|\d+,\d\d?|\d{1,3}(?:[.,]\d\d\d?)*[.,]\d{3}(?:[.,]\d+)?")
_LONGEST_NUMBER = 32
_LONGEST_WORD = 200  # characters; a longer run of letters is no word
_HAN_NUMERALS = re.compile("[〇零一二两兩三四五六七八九十百千万萬亿億]{2}")
_KOREAN_PARTICLE = re.compile("[은는이가을를의에와과도로으만께였입]|부터|까지|보다|처럼")


class Cut(IntEnum):
    """What a span cuts through with its ends, from the harmless to the worst."""

    NOTHING = 0
    WORD = 1
    NUMBER = 2


def _is_in_spaced_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)


def is_word_boundary(text: str, at: int) -> bool:
    """Whether a span of whole words may begin or end just before `text[at]`."""
    if not 0 < at < len(text):
        return True
    return unicodedata.category(text[at])[0] != "M" and not all(map(_is_in_spaced_word, text[at - 1 : at + 1]))


def whole_words(text: str, start: int, end: int) -> tuple[int, int]:
    """The span, widened so that it neither begins nor ends inside a word."""
    starts, ends = range(start, start - _LONGEST_WORD, -1), range(end, end + _LONGEST_WORD)
    return (
        next((at for at in starts if is_word_boundary(text, at)), start),
        next((at for at in ends if is_word_boundary(text, at)), end),
    )


def worst_cut(text: str, start: int, end: int) -> Cut:
    """Korean writes a particle onto its noun, so a span that ends before one is whole."""
    return max(cut_at(text, start), Cut.NOTHING if _KOREAN_PARTICLE.match(text, end) else cut_at(text, end))


def cut_at(text: str, at: int) -> Cut:
    """What a span cuts that begins or ends just before `text[at]`."""
    if not 0 < at < len(text):
        return Cut.NOTHING
    pair = text[at - 1 : at + 1]
    if pair.isdecimal():
        return Cut.NUMBER
    if any(map(str.isdecimal, pair)):
        for run in _DIGITS_AND_MARKS.finditer(text, max(at - _LONGEST_NUMBER, 0), at + _LONGEST_NUMBER):
            if run.start() < at < run.end():
                return Cut.NUMBER if _NUMBER.fullmatch(run[0]) else Cut.WORD
    # Chinese numerals are also parts of ordinary words, so two of them together need not be one number.
    return Cut.NOTHING if is_word_boundary(text, at) and not _HAN_NUMERALS.match(pair) else Cut.WORD
