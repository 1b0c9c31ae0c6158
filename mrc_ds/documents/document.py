"""A document's text with its places. A line break parts two paragraphs, and a blank line two cells or columns."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mrc_ds.data.reading.repairs import MAX_PASSAGE_CHARACTERS, whole_characters

PARAGRAPH, BLOCK = "\n", "\n\n"
SCANNED = "It holds pictures but no text, so it is probably scanned. Run OCR on it first."
_PLACES_NAMED = 10

# Browsers print some Chinese characters as the radicals that look the same, which no vocabulary has. NFKC mends those
# of the Kangxi block. These are the supplement's, from Unicode's EquivalentUnifiedIdeograph.txt.
_RADICALS = (
    "⺁⺂⺃⺄⺅⺆⺈⺉⺊⺋⺌⺍⺎⺏⺐⺒⺓⺔⺖⺗⺘⺙⺛⺜⺝⺞⺟⺠⺡⺢⺣⺤⺥⺦⺧⺨⺩⺫⺬⺭⺯⺰⺱⺲⺳⺴⺶⺹⺺⺻⺼⺾⺿⻀⻁⻂⻃⻄⻅⻆⻈⻉⻋⻌⻍⻎⻏⻐⻑⻒⻓⻔⻖⻗⻘⻙⻚⻛⻜⻝⻟⻠⻢⻣⻤⻥⻦⻧⻨⻩⻪⻫⻬⻭⻮⻯⻰⻱⻲⻳",
    "厂乛乚乙亻冂刀刂卜㔾小小兀尣尢巳幺彑忄心扌攵旡日月歺母民氵氺灬爫爫丬牛犭王目示礻糹纟罓罒㓁冗羊耂肀聿肉艹艹艹虎衤覀西见角讠贝车辶辶辶邑钅長镸长门阝雨青韦页风飞食飠饣马骨鬼鱼鸟卤麦黄黾斉齐歯齿竜龙龜亀龟",
)
_PLAIN = str.maketrans(_RADICALS[0] + "\xa0\u2007\u202f\u2011\u2010", _RADICALS[1] + "   --", "\xad\u200b\ufeff\0")
# Kangxi radicals, compatibility ideographs, ligatures and Arabic's shaped letters. NFKC of all would make 10⁶ into 106.
_PRINTED_FORMS = re.compile("[\u2f00-\u2fd5\uf900-\ufdff\ufe70-\ufefc]+")
_RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_NOTED_AMOUNT = re.compile(r"([$€£¥￥] ?[\d.,]*\d)(?=[⁰¹²³⁴-⁹])")


class Unreadable(Exception):
    """What is wrong with one document, in a sentence that a table can show beside the file's name."""


class Document(NamedTuple):
    text: str  # every line ends in \n alone
    # For a file without lines: where each page or paragraph starts in the text, and what it is called.
    starts: Sequence[int] = ()
    names: Sequence[str] = ()
    caveat: str = ""  # says what could not be read. If that is all of it, the text is empty

    @classmethod
    def of(cls, pieces: Iterable[tuple[str, str, str]], caveats: Iterable[str] = ()) -> "Document":
        """Each piece has the name of its place, what parts it from the piece before, and its text."""
        starts: list[int] = []
        names: list[str] = []
        texts, length = [], 0
        for name, parting, text in pieces:
            if not (text := _NOTED_AMOUNT.sub(r"\1 ", tidy(text).strip())):  # no price has an exponent
                continue
            parting = parting if length else ""
            if names[-1:] != [name]:
                starts.append(length + len(parting))
                names.append(name)
            texts.append(parting + text)
            check_length(length := length + len(texts[-1]))
        return cls("".join(texts), starts, names, " ".join(dict.fromkeys(caveats)))

    def place_of(self, offset: int) -> int | str | None:
        """The number of the line, or a name such as "page 3". A yes or a no has no place."""
        if offset < 0:
            return None
        if self.starts:
            return self.names[bisect_right(self.starts, offset) - 1]
        return self.text.count("\n", 0, offset) + 1


def tidy(text: str) -> str:
    """The model would read what people cannot see: line endings, soft hyphens, ligatures and trailing blanks."""
    text = _PRINTED_FORMS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text.translate(_PLAIN))
    return whole_characters("\n".join(line.rstrip() for line in re.split(r"\r\n?|\n", text)).rstrip())


def raised(text: str) -> str:
    """A superscript. Its digits must not join the number before it, but the letters of 20th belong to theirs."""
    return text.translate(_RAISED) if re.fullmatch(r"[\d\s+\-−,()]+", text) else text


def check_length(characters: int) -> None:
    if characters > MAX_PASSAGE_CHARACTERS:
        raise Unreadable(f"It is over the limit of {MAX_PASSAGE_CHARACTERS:,} characters. Split it.")


def listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers[:_PLACES_NAMED])) + (", …" if len(numbers) > _PLACES_NAMED else "")
