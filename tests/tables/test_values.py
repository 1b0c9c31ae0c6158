"""Dates, numbers and durations, as documents and spreadsheets write them."""

import random

import pytest

from mrc_ds.tables.columns import Column
from mrc_ds.tables.values import key_of, mentions, places_of, readings_of
from tests.support.texts import PIECES

VALUES = {
    "date": {
        "2009-04-30": ["this 30th day of April, 2009", "April 30, 2009", "30/4/09", "4/30/2009", "30-Apr-09"],
        "2019-03-05": [
            "二〇一九年三月五日",
            "民國108年3月5日",
            "5. März 2019",
            "5.3.2019",
            "２０１９／３／５",
            "fifth of March 2019",
        ],
        "2012-01": ["January, 2012", "the __ day of January 2012", "2012年1月"],
        None: ["200", "1987", "two years", "31 April 2009", "April 30", "Section 1.2.10", "it may 2000 times"],
    },
    "number": {
        "2500000": ["$2.5 million", "two and a half million", "250万元", "2 500 000", "2.500.000", "$2.5m", "2.5×10⁶"],
        "200000": ["人民币二十万元", "贰拾万"],
        "35000": ["3.5万", "三点五万", "35,000 euros"],
        "1234.5": ["1.234,50 EUR", "1,234.50"],
        "-20": ["−20 °C"],
        "50": ["50 m", "fifty (50) m", "$50 ²"],
        None: ["May 20, 2014", "1,2,3", "一般", "someone"],
    },
    "duration": {
        "3 years": ["three (3) years", "a three-year term", "the third anniversary", "三年", "3 Jahren"],
        "1 year": ["one (1) year", "for a year"],
        "30 months": ["two years and six months", "两年零六个月"],
        "1.5 years": ["一年半", "one and a half years"],
        "10 business days": ["ten (10) business days", "十个工作日"],
        None: ["2019年3月5日", "2019年", "3", "years"],
    },
}


@pytest.mark.parametrize("kind", VALUES)
def test_each_spelling_gives_its_value_and_nothing_is_invented(kind):
    column = Column("a", "?", kind)
    for value, texts in VALUES[kind].items():
        for text in texts:
            assert [found.readings for found in mentions(text, column)] == ([(value,)] if value else []), text
        assert value is None or readings_of(value, column) == (value,)


def test_what_may_be_either_has_both_readings_until_the_order_decides():
    def read(text, kind, order=None):
        return readings_of(text, Column("a", "?", kind, order=order))

    assert read("9/4/12", "date") == ("2012-09-04", "2012-04-09")
    assert (read("9/4/12", "date", "day-first"), read("9/4/12", "date", "month-first")) == (
        ("2012-04-09",),
        ("2012-09-04",),
    )
    assert (read("1.900 €", "number"), read("1.900", "number")) == (("1.9", "1900"), ("1.9",))


def test_a_value_is_found_whatever_its_case_and_punctuation_but_only_whole():
    def found(value, text, kind="text"):
        return [text[start:end] for start, end in places_of(value, text, Column("a", "?", kind))]

    assert found("Nike Inc.", "NIKE, Inc. and Nike\ninc or Nike Incense") == ["NIKE, Inc.", "Nike\ninc"]
    assert found("Leggett and Platt", "Leggett & Platt") == ["Leggett & Platt"]
    assert found("Cafe", "Café, cafés") == ["Café"]
    assert found("青禾物业", "出租方为青禾物业有限公司") == ["青禾物业"]
    assert found("1.5", "15 or 1.5") == ["1.5"]
    assert found("2 years", "twenty-four (24) months, or 2 months", "duration") == ["twenty-four (24) months"]
    assert key_of("C++", Column("a", "?")) != key_of("C", Column("a", "?"))


def test_any_text_gives_values_that_read_back_as_themselves():
    rng, pieces = (
        random.Random(0),
        [*PIECES, *"0123456789/.-,年月日万点十零⁶", "one ", "hundred ", "and ", " years", "May "],
    )
    for _ in range(1500):
        text = "".join(rng.choices(pieces, k=rng.randrange(14)))
        for column in (Column("a", "?", kind) for kind in VALUES):
            for found in mentions(text, column):
                assert 0 <= found.start < found.end <= len(text), text
                assert all(readings_of(value, column) == (value,) for value in found.readings), text
