"""ESP's segments: where a passage is cut, in characters."""

import re
from functools import lru_cache

import numpy as np

from mrc_ds.data.words import KANA

_CLOSERS = "”’」』）)]}】》〉〕»›"
_INSIDE_NUMBERS = ".,．"
_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff]")
_KANA, _HIRAGANA = re.compile(f"[{KANA}]"), re.compile("[\u3041-\u3096]")
_LETTER = re.compile(r"[^\W\d_]")
# Thai, Lao and Khmer put a space where other scripts put a comma or a full stop. The one that they also put around a
# number or a foreign word, or before the sign that repeats a word, ends no phrase.
_PHRASED = "\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ece\u1780-\u17d3\u17d7"
_PHRASED_LETTER = re.compile(f"[{_PHRASED}]")
_PHRASE_END = re.compile(f"""[{_PHRASED}{re.escape(_CLOSERS)}"](?=\\s++(?![ๆໆៗฯ])[“"]?[{_PHRASED}])""")
# Such as พ.ศ., the year of the Buddhist era. Neither its dots nor the spaces around it end a phrase.
_ABBREVIATION = re.compile(rf"(?:[{_PHRASED}]{{1,4}}\.){{2,}}|(?<![{_PHRASED}])[{_PHRASED}]{{1,4}}\.")


@lru_cache(maxsize=8)
def _marks_and_quotes(marks: str) -> re.Pattern[str]:
    return re.compile(f'[{re.escape(marks)}"]')


def segment_cuts(text: str, marks: str, by_script: bool = True) -> np.ndarray:
    """The character offsets at which a new segment starts, in order."""
    if by_script and _is_japanese(text):
        return _cuts_after(text, marks + "、")  # its comma, whereas Chinese uses this mark only within lists
    if by_script and _is_phrased_by_spaces(text):
        text = _ABBREVIATION.sub(lambda match: "x" * len(match[0]), text)
        phrases = np.array([match.end() for match in _PHRASE_END.finditer(text)], dtype=np.int64)
        return np.union1d(_cuts_after(text, marks), phrases)
    return _cuts_after(text, marks)


def _count(letters: re.Pattern[str], text: str) -> int:
    return letters.subn("", text)[1]


def _is_japanese(text: str) -> bool:
    """Chinese that quotes Japanese names has kana too, but little of the hiragana in which the grammar is written."""
    if "、" not in text or not _KANA.search(text):
        return False
    hiragana, han = _count(_HIRAGANA, text), _count(_HAN, text)
    return hiragana > han if "，" in text else 10 * hiragana > han or _count(_KANA, text) > han


def _is_phrased_by_spaces(text: str) -> bool:
    own = _count(_PHRASED_LETTER, text)
    return own > 0 and own > 3 * _count(_HAN, text) and 3 * own > _count(_LETTER, text)


def _cuts_after(text: str, marks: str) -> np.ndarray:
    cuts, done, in_quotes = [], 0, False
    for match in _marks_and_quotes(marks).finditer(text):
        at, character = match.start(), match[0]
        if at < done:
            continue
        if character not in marks:
            in_quotes = not in_quotes
            continue
        if character in _INSIDE_NUMBERS and text[at - 1 : at].isdigit() and text[at + 1 : at + 2].isdigit():
            continue
        done = at + 1
        while done < len(text):  # further marks, closing quotes and closing brackets stay with this segment
            following = text[done]
            if following == '"' and in_quotes:
                in_quotes = False
            elif following not in marks + _CLOSERS and (following != "'" or text[done + 1 : done + 2].isalnum()):
                break
            done += 1
        cuts.append(done)
    return np.array(cuts, dtype=np.int64)


def segments_spanned(cuts: np.ndarray, start: int, end: int) -> int:
    """In how many segments the characters from `start` up to `end` lie."""
    return int(np.searchsorted(cuts, end) - np.searchsorted(cuts, start, "right")) + 1


def merge_shortest(bounds: np.ndarray, most: int) -> np.ndarray:
    """Joins the two neighbours that are shortest together, until `bounds` marks at most `most` segments."""
    while len(bounds) - 1 > most:
        bounds = np.delete(bounds, np.argmin(bounds[2:] - bounds[:-2]) + 1)
    return bounds
