import random
import unicodedata

import pytest

from mrc_ds.data.offsets import locate

LONG = 400_000  # in quadratic time, each case below would take many minutes


def test_the_nearest_place_is_that_of_a_search_through_all():
    rng = random.Random(0)
    for _ in range(2000):
        context, answer = (
            "".join(rng.choices(kinds, k=rng.randint(1, most))) for kinds, most in (("ab-", 30), ("ab", 3))
        )
        start = rng.randrange(40)
        places = [at for at in range(len(context)) if context.startswith(answer, at)]
        whole = [at for at in places if f"-{context}-".startswith(f"-{answer}-", at)]
        places = places if start in places else whole or places
        assert locate(context, answer, start)[0].start == min(places, key=lambda at: abs(at - start), default=-1)


@pytest.mark.parametrize(
    ("context", "count", "mend"),
    [
        ("桥", lambda text: len(text.encode()), "bytes"),
        ("😀", lambda text: len(text.encode("utf-16-le")) // 2, "UTF-16 units"),
        ("e\u0301\u1112\u1161\u11ab", lambda text: len(unicodedata.normalize("NFC", text)), "composed accents"),
    ],
)
def test_a_miscount_is_explained_far_into_a_passage(context, count, mend):
    before = context * 9000
    context, at = f"x{before}x{before}x", len(before) + 1
    assert locate(context, "x", count(context[:at])) == (("x", at), f"offset counted {mend}")


def test_long_runs_of_one_character_or_of_accents():
    run, half = "a" * LONG, "a" * (LONG // 2)
    assert locate(run, half, None) == ((half, 0), "no offset: guessed the first place")
    assert locate(run, half, LONG)[0].start == LONG // 2
    assert locate(f"{half}b{half}{run}", f"{half}b{half}", LONG)[0].start == 0
    assert locate("é" * LONG, "e\u0301" * (LONG // 2) + "e", None)[0].start == -1
    accents = "\u0301" * (LONG // 2) + "\u0316" * (LONG // 2)  # in the order that is slowest to sort
    assert locate(f"a{accents} mill", "mill", LONG + 9)[0].start == LONG + 2
