"""Where words begin and end. In a script without spaces, that may be anywhere."""

import re
import unicodedata

KANA = "\u3040-\u30ff\uff66-\uff9f"
# With Han, Thai, Lao, Tibetan, Burmese and Khmer.
UNSPACED = f"\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f{KANA}\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
_UNSPACED = re.compile(f"[{UNSPACED}]")


def _is_in_spaced_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)


def is_word_boundary(text: str, at: int) -> bool:
    """Whether a span of whole words may begin or end just before `text[at]`."""
    if not 0 < at < len(text):
        return True
    return unicodedata.category(text[at])[0] != "M" and not all(map(_is_in_spaced_word, text[at - 1 : at + 1]))
