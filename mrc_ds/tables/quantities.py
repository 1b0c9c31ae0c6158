"""Numbers and durations in a text: in figures, in English words, and in Chinese."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cache

import cn2an
from babel.units import format_unit
from text_to_num import alpha2digit, text2num

from mrc_ds.tables.dates import dates_in
from mrc_ds.tables.mentions import END, LANGUAGES, START, Mention, any_of, narrowed, without_overlaps

_POWERS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12, "mn": 6, "bn": 9, "mio": 6, "mrd": 9}
_POWERS |= {
    "millions": 6,
    "millionen": 6,
    "milliarde": 9,
    "milliarden": 9,
    "milliard": 9,
    "milliards": 9,
    "lakh": 5,
    "crore": 7,
}
_AFTER_MONEY = {"k": 3, "m": 6, "mm": 6, "b": 9}  # elsewhere these are units
_WORD = (
    "(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
    f"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|billion){END}"
)
_WORDS = rf"{_WORD}(?:(?:[\s-]+|(?<=[dn])\s+and\s+(?!one[- ]half)){_WORD})*"
_FIGURES = r"\d{1,3}(?:[ '’]\d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,]\d+)*|\.\d+"
_HAN_DIGITS = "零〇一二两兩三四五六七八九十壹贰貳叁參肆伍陆陸柒捌玖拾"
_HAN_UNITS = "百千万萬亿億佰仟"
_HAN = (
    rf"(?:\d+(?:\.\d+)? ?[{_HAN_UNITS}]+)+\d*"
    rf"|[{_HAN_DIGITS}][{_HAN_DIGITS}{_HAN_UNITS}]*(?:[点點][{_HAN_DIGITS}]+[万萬亿億]?)?"
)
_SIMPLIFIED = str.maketrans("〇兩貳參陸萬億點", "零两贰叁陆万亿点", " ")
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)])-(?=[$€£¥]?\.?\d)|[负負])?(?P<money>[$€£¥￥] ?)?(?:(?:百分之)?(?P<han>{_HAN})"
    rf"|{START}(?<![\d.,])(?P<figures>{_FIGURES})(?:(?: ?[×x·] ?10|(?<=\b10))(?P<exponent>⁻?[⁰¹²³⁴-⁹]{{1,2}})"
    rf"|\s?(?P<power>{any_of(_POWERS)}|(?(money)(?:{any_of(_AFTER_MONEY)})|(?!))){END})?"
    rf"|{START}(?P<words>{_WORDS}))(?P<half>\s+and\s+(?:a|one)[- ]half| 1/2|½)?(?:\s+(?P<last>million|billion){END})?"
    rf"(?:\s*\(\s*(?P<again>\d[\d.,]*)\s*\))?",
    re.IGNORECASE,
)
_IN_CHINESE = {
    "年": "year",
    "周年": "year",
    "个月": "month",
    "個月": "month",
    "ヶ月": "month",
    "개월": "month",
    "년": "year",
}
_IN_CHINESE |= dict.fromkeys(("周", "週", "星期", "个星期", "個星期"), "week") | dict.fromkeys(
    ("天", "日", "个自然日"), "day"
)
_IN_CHINESE |= dict.fromkeys(("个工作日", "個工作日", "工作日"), "business day") | {
    "小时": "hour",
    "小時": "hour",
    "分钟": "minute",
}
_ANNIVERSARY = re.compile(r"\b(\w+(?:-\w+)?)(?:\s*\(\w+\))?(?:[\s-]+(?:year|annual))?\s+anniversary", re.IGNORECASE)
_IN_SMALLER_UNITS = {"year": (12, "month"), "week": (7, "day"), "hour": (60, "minute")}


def in_figures(number: Decimal) -> str:
    return f"{number.normalize():f}"


def _of_figures(figures: str, in_euros: bool) -> list[Decimal]:
    """Nothing for a date or a list. 1,234 has thousands, and 1.234 has decimals, unless it may be a price in euros."""
    *groups, last = re.split("[.,]", plain := re.sub("[ '’]", "", figures))
    marks = re.findall("[.,]", plain)
    could_be_thousands = len(last) == 3 and len(set(marks)) == 1 and 0 < len(groups[0]) <= 3 and groups[0] != "0"
    if len(set(marks[:-1])) > 1 or any(len(group) not in (2, 3) for group in groups[1:]):
        return []
    whole, with_decimals = Decimal("".join([*groups, last])), Decimal(f"0{''.join(groups)}.{last}")
    if not marks or (could_be_thousands and (marks != ["."])):
        return [whole]
    if len(marks) > 1 and marks[-1] == marks[-2]:
        return []
    return [with_decimals, whole] if could_be_thousands and in_euros else [with_decimals]


def _values(match: re.Match[str]) -> list[Decimal]:
    if match["again"] and not match["figures"]:
        return _of_figures(match["again"], False)
    values = []
    with suppress(ValueError, KeyError):  # words that make no number
        if match["han"]:
            han = match["han"].translate(_SIMPLIFIED)
            unit = {"万": 4, "亿": 8}.get(han[-1], 0) * ("点" in han)  # cn2an takes no unit after decimals in words
            values = [Decimal(str(cn2an.cn2an(han[:-1] if unit else han, "smart"))).scaleb(unit)]
        elif match["words"]:
            words = " ".join(match["words"].lower().split())
            values = [Decimal(text2num(words, "en"))]
    if match["figures"]:
        around = match.string[max(match.start() - 4, 0) : match.end() + 6]
        values = _of_figures(match["figures"], bool(re.search("€|eur", around, re.IGNORECASE)))
    power = sum((_POWERS | _AFTER_MONEY)[word.lower()] for word in (match["power"], match["last"]) if word)
    if match["exponent"]:
        power = int(match["exponent"].translate(_RAISED)) - (match.end("figures") == match.start("exponent"))
    half, sign = Decimal("0.5") * bool(match["half"]), -1 if match["minus"] else 1
    return [sign * (value + half).scaleb(power) for value in values]


def _numbers(text: str) -> Iterator[tuple[re.Match[str], list[Decimal]]]:
    return ((match, values) for match in _NUMBER.finditer(narrowed(text)) if (values := _values(match)))


def numbers_in(text: str) -> list[Mention]:
    """The parts of a date are none, and neither is the 一 of an ordinary Chinese word."""
    dates = dates_in(text, None)
    return [
        Mention(*match.span(), tuple(map(in_figures, values)))
        for match, values in _numbers(text)
        if not any(date.start <= match.start() < date.end for date in dates)
        and not (match[0] == "一" and re.match("[般切致些直定起律旦样樣同方]", text[match.end() :]))
    ]


@cache
def _units() -> tuple[dict[str, str], re.Pattern[str]]:
    names = {"yr": "year", "yrs": "year"}
    for language in LANGUAGES[::-1]:  # English last, so that its names stand
        for unit in ("year", "month", "week", "day", "hour", "minute"):
            spelt = (format_unit(count, f"duration-{unit}", locale=language, format="#") for count in (1, 3, 5, 21))
            names |= {re.sub(r"[\d\s]", "", text).lower(): unit for text in spelt}
    names |= {f"{name}n": names[name] for name in ("jahre", "monate", "tage")}
    kind = r"(?:(?P<business>business|working)\s+|(?:calendar|consecutive|full)\s+)?"
    pattern = rf"[\s-]*(?:{kind}(?P<unit>{any_of(names)}){END}|(?P<han>{any_of(_IN_CHINESE)})(?P<half>半)?)"
    return names | _IN_CHINESE, re.compile(pattern, re.IGNORECASE)


def durations_in(text: str) -> list[Mention]:
    """Such as `3 years`. One of two units, such as two years and six months, is given in the smaller."""
    (names, pattern), dates = _units(), dates_in(text, None)
    found: list[tuple[int, int, Decimal, str]] = []
    for number, (value, *_) in _numbers(text):
        is_dated = any(date.start <= number.start() < date.end for date in dates) or text[: number.start()].endswith(
            "月"
        )
        if (named := pattern.match(text, number.end())) and not is_dated and not (named["han"] and value >= 1000):
            unit = "business " * bool(named["business"]) + names.get((named["unit"] or named["han"]).lower(), "")
            start, value = number.start(), abs(value) + Decimal("0.5") * bool(named["half"])
            larger = found[-1] if found and re.fullmatch(r"[\s,]*(and|零|又)?\s*", text[found[-1][1] : start]) else None
            if larger and (smaller := _IN_SMALLER_UNITS.get(larger[3])) and smaller[1] == unit:
                start, value = found.pop()[0], larger[2] * smaller[0] + value
            found.append((start, named.end(), value, unit))
    for match in _ANNIVERSARY.finditer(text):
        if years := re.fullmatch(r"(\d+)(st|nd|rd|th)", alpha2digit(match[1].lower(), "en", 0)):
            found.append((*match.span(), Decimal(years[1]), "year"))
    found += [(*match.span(), Decimal(6), "month") for match in re.finditer("半年|half a year", text)]
    found += [
        (*m.span(), Decimal(1), m[1]) for m in re.finditer(r"(?:(?<=for )|(?<=of )|^)an? (year|month|week)\b", text)
    ]
    return without_overlaps(
        Mention(start, end, (f"{in_figures(value)} {unit}{'s' * (value != 1)}",)) for start, end, value, unit in found
    )


def in_smallest_unit(duration: str) -> str:
    """So that 2 years and 24 months are the same."""
    count, _, unit = duration.partition(" ")
    times, unit = _IN_SMALLER_UNITS.get(unit.removesuffix("s"), (1, unit.removesuffix("s")))
    return f"{in_figures(Decimal(count) * times)} {unit}"
