"""Excel's format codes, such as `"$"#,##0.00` or `d-mmm-yy`. Babel writes the digits and the dates."""

import datetime
import decimal
import operator
import re
from fractions import Fraction

from babel.dates import format_datetime
from babel.numbers import format_decimal

_LITERAL = r'"[^"]*"?|[\\_*].|\[[^\]]*\]'  # quoted, escaped, padding, and a colour, condition or currency
_SECTION = re.compile(rf"((?:{_LITERAL}|[^;])*+)(?:;|$)")
_DIGITS = re.compile(r"[.#0?][#0?,.]*(?:E[+-]0+)?")
_NUMBER_PART = re.compile(rf"{_LITERAL}|General|(?:[#0?]+ +)?[#0?]+/(?:[#?]+|\d+)|{_DIGITS.pattern}|.")
_DATE_PART = re.compile(rf"\[(?:h+|m+|s+)\]|{_LITERAL}|AM/PM|y+|m+|d+|h+|s+|\.0+|.", re.IGNORECASE)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<>": operator.ne, "<": operator.lt, ">": operator.gt}
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def _literal(part: str) -> str:
    if part.startswith("["):
        return part[2:-1].partition("-")[0] if part.startswith("[$") else ""
    if part.startswith('"'):
        return part.strip('"')
    return part[1:] if part[0] == "\\" else "" if part[0] in "_*" else part


def _section(value: float, code: str) -> tuple[str, str]:
    """The part of the code that is for this value, and the sign that has to stand before it."""
    sections = _SECTION.findall(code.removesuffix(";@"))[:-1] or [code]
    if not _CONDITION.search(code):
        number = 1 if value < 0 else 2 if value == 0 else 0
        return (sections[number], "") if number < len(sections) else (sections[0], "-" * (value < 0))
    for section in sections:
        condition = _CONDITION.search(section)
        if not condition or _COMPARISONS.get(condition[1], operator.eq)(value, float(condition[2])):
            break
    return section, "-" * (value < 0 and "-" not in _CONDITION.sub("", section))


def format_number(value: float, code: str, region: str) -> str:
    """`region` is a locale such as de, which decides the separators."""
    section, sign = _section(value, code)
    parts = _NUMBER_PART.findall(section)
    number = abs(decimal.Decimal(f"{value:.15g}" if isinstance(value, float) else value)) * 100 ** parts.count("%")
    texts = list(map(_literal, parts))
    places = [at for at, part in enumerate(parts) if _DIGITS.fullmatch(part) and part != "."]
    if len(places) > 1:  # as in a telephone number, whose digits are dealt out from the right
        digits = f"{number:.0f}"
        for at in reversed(places):
            count = len(digits) if at == places[0] else len(parts[at])
            digits, texts[at] = digits[:-count], digits[-count:].zfill(parts[at].count("0"))
    elif places:
        texts[places[0]] = _digits(number, parts[places[0]], region)
    for at, part in enumerate(parts):
        if part in ("General", "@"):  # a narrow column rounds such a number, but its author means all the digits
            texts[at] = _digits(number, "0." + "#" * 30, region)
        elif part[0] in "#0?" and "/" in part:
            texts[at] = _fraction(Fraction(number), part)
    return sign + "".join(texts).strip()


def _digits(number: decimal.Decimal, part: str, region: str) -> str:
    pattern = part.rstrip(",")
    number /= 1000 ** (len(part) - len(pattern))  # each comma at the end stands for thousands
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP, prec=400):
        return format_decimal(number, pattern.replace("?", "#"), region)


def _fraction(number: Fraction, part: str) -> str:
    whole = int(number) if " " in part else 0
    below = part.partition("/")[2]
    if below.strip("#?0"):
        above, denominator = round((number - whole) * int(below)), int(below)
    else:
        above, denominator = (number - whole).limit_denominator(10 ** len(below) - 1).as_integer_ratio()
    if " " in part and above in (0, denominator):
        return str(whole + bool(above))
    return f"{whole or ''} {above}/{denominator}".strip()


def format_moment(value: datetime.date | datetime.time | datetime.timedelta, code: str) -> str:
    """With English names for months and days."""
    elapsed, start = datetime.timedelta(), datetime.datetime(1899, 12, 31)
    if isinstance(value, datetime.timedelta):
        elapsed, value = value, start + value
    elif isinstance(value, datetime.time):
        value = datetime.datetime.combine(start, value)
    parts = _DATE_PART.findall(_section(1, code)[0])
    units = {
        at: part.lower().lstrip("[")[0] for at, part in enumerate(parts) if re.match(r"(?i)\[?[hms]+\]|[ymdhs]", part)
    }
    neighbours = dict(zip(units, zip(["", *units.values()], [*units.values(), ""][1:], strict=False), strict=True))
    twelve_hours = "AM/PM" in map(str.upper, parts)

    def text(at: int, part: str) -> str:
        unit, (before, after) = units.get(at), neighbours.get(at, ("", ""))
        if not unit:
            if re.fullmatch(r"\.0+", part):
                return format_datetime(value, "." + "S" * (len(part) - 1), locale="en")
            return format_datetime(value, "a", locale="en") if part.upper() == "AM/PM" else _literal(part)
        if part.startswith("["):
            return str(int(elapsed.total_seconds() // _SECONDS[unit])).zfill(len(part) - 2)
        letter = {
            "m": "m" if len(part) <= 2 and (before == "h" or after == "s") else "M",  # the minute, or the month
            "d": "E" if len(part) > 2 else "d",
            "h": "h" if twelve_hours else "H",
        }.get(unit, unit)
        return format_datetime(value, letter * min(len(part), 4), locale="en")

    return "".join(map(text, range(len(parts)), parts)).strip()
