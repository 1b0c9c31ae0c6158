"""Dates in a text. What the text leaves out stays out: January 2012 is 2012-01, and a day needs its year.

The libraries that search for dates fill in what is missing, and take most numbers for one.
"""

import datetime
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import cn2an
from babel.dates import get_month_names
from text_to_num import alpha2digit

from mrc_ds.tables.columns import Order
from mrc_ds.tables.mentions import END, LANGUAGES, START, Mention, any_of, narrowed, without_overlaps

_ERAS = {"民國": 1911, "民国": 1911, "昭和": 1925, "平成": 1988, "令和": 2018}  # the year before each one's first
_HAN = "[\\d〇○零一二三四五六七八九十百元]"
_DAY_IN_WORDS = (
    "(?:(?:twenty|thirty)[- ]?)?(?:first|second|third|fourth|fifth|sixth|seventh|eighth|ninth)"
    "|tenth|eleventh|twelfth|(?:thir|four|fif|six|seven|eigh|nine)teenth|twentieth|thirtieth"
)


@cache
def _months() -> dict[str, int]:
    """A short name may be any word in another language, so only the English ones count."""
    names = {"sept": 9} | {name.lower(): month for month, name in get_month_names("abbreviated", locale="en").items()}
    for language in LANGUAGES:
        for context in ("format", "stand-alone"):
            names |= {name.lower(): month for month, name in get_month_names("wide", context, language).items()}
    return names


@cache
def _patterns() -> list[re.Pattern[str]]:
    month, year = rf"(?P<month>{any_of(_months())})\.?", r"(?P<year>[12]\d{3})"
    day = rf"(?P<day>\d\d?(?: ?(?:st|nd|rd|th|er|º))?|{_DAY_IN_WORDS})"
    patterns = [
        rf"{START}{day}[.\s_]*(?:day\s+)?(?:(?:of|de)\s+)?{month}[,\s]*(?:(?:of|de|in the year)\s+)?{year}{END}",
        rf"{START}{month}\s*(?:the\s+)?{day}(?:\s*,\s*|[.\s]+){year}{END}",
        rf"{START}(?P<day>\d\d?)-{month}-(?P<year>\d\d|\d{{4}}){END}",  # as a spreadsheet writes one
        rf"{START}(?-i:(?!may\s)){month}[,\s]*(?:(?:of|de)\s+)?{year}{END}",
        rf"{START}(?<![./-]){year}(?P<mark>[./-])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)(?!\d|[./-]\d)",
        rf"{START}(?<!\d[./-])(?P<one>\d\d?)(?P<mark>[/-]|\. ?(?=\d\d?\. ?\d{{4}})|\.(?=\d\d\.\d\d))"
        rf"(?P<other>\d\d?)(?P=mark)(?P<year>[12]\d{{3}}|\d\d)(?!\d|[./-]\d)",
        rf"(?P<era>{any_of(_ERAS)})?\s*(?P<year>{_HAN}{{1,5}})\s*[年년]\s*(?P<month>{_HAN}{{1,2}})\s*[月월]"
        rf"(?:\s*(?P<day>{_HAN}{{1,3}})\s*[日号號일])?",
    ]
    return [re.compile(pattern, re.IGNORECASE) for pattern in patterns]


def dates_in(text: str, order: Order | None) -> list[Mention]:
    matches = (match for pattern in _patterns() for match in pattern.finditer(narrowed(text)))
    found = (
        Mention(match.end() - len(match[0].lstrip()), match.end(), tuple(_readings(match, order))) for match in matches
    )
    # A day that does not exist, such as 31 April 2009, is no mention of April 2009 either.
    return [mention for mention in without_overlaps(found) if mention.readings]


def _readings(match: re.Match[str], order: Order | None) -> Iterator[str]:
    parts = match.groupdict()
    year, era = _number(parts["year"]), parts.get("era")
    if era:
        year += _ERAS[era]
    elif len(parts["year"]) == 2 and "era" not in parts:
        year += 1900 if year >= 69 else 2000  # as POSIX has it
    if "one" in parts:
        one, other = int(parts["one"]), int(parts["other"])
        ways = {"month-first": (one, other), "day-first": (other, one)}
        order = order or ("day-first" if "." in parts["mark"] else None)  # no country writes the month first with dots
        places = [ways[order]] if order and ways[order][0] <= 12 else list(dict.fromkeys(ways.values()))
    else:
        month = _months().get(parts["month"].lower()) or _number(parts["month"])
        places = [(month, _number(parts["day"]) if parts.get("day") else -1)]
    for month, day in places if 1000 <= year < 3000 else ():
        with suppress(ValueError):
            yield datetime.date(year, month, abs(day)).isoformat()[: 7 if day < 0 else 10]


def _number(text: str) -> int:
    """0, which no date has, if it is none."""
    if digits := re.fullmatch(r"(\d+)\D*", alpha2digit(text.lower(), "en", 0) if text.isascii() else text):
        return int(digits[1])
    with suppress(ValueError):
        return int(cn2an.cn2an(text.replace("元", "一").replace("○", "零").replace("〇", "零"), "smart"))
    return 0
