"""The sentence that comes with an answer."""

import random

import pytest

from mrc_ds.outputs.answer import Answer
from mrc_ds.scoring.quotation import with_sentence


def quoted(context, start, end):
    return with_sentence(Answer(context[start:end], start, end, 0, 1), context)


@pytest.mark.parametrize(
    ("sentence", "answer"),
    [
        ("There is no evidence that Mr. Smith or J. K. Lee paid 900 euros in St. Louis in 1987.", "900 euros"),
        ("It is not true that the bridge\nis 120 metres long.", "120 metres"),
        ("Niemand glaubt, dass er am 3. Oktober z.B. 900 Euro zahlte.", "900 Euro"),
        ("没有证据表明《桥！》一书长120页。", "120页"),
        ("He left in May. Then he came back.", "May. Then"),
    ],
)
@pytest.mark.parametrize("filler", [1, 95, 3000])
def test_it_is_whole_wherever_it_stands(sentence, answer, filler):
    context = "He ran far. " * filler + sentence + " It rained all day. " * filler
    found = quoted(context, context.index(answer), context.index(answer) + len(answer))
    assert (found.sentence, found.sentence_start) == (sentence, context.index(sentence))


def test_it_is_a_slice_of_the_passage_that_holds_the_answer():
    rng, pieces = (
        random.Random(0),
        ["Mr. ", "a", "。", "桥", " ", "\n", "\n\n", "?! ", "3.", "“", "”", "😀", "\xa0", "ก"],
    )
    for _ in range(300):
        context = "".join(rng.choices(pieces, k=rng.choice([3, 30, 1500])))
        start = rng.randrange(len(context))
        found = quoted(context, start, rng.randint(start + 1, len(context)))
        assert context.startswith(found.sentence, found.sentence_start)
        assert found.sentence_start <= found.start < found.end <= found.sentence_start + len(found.sentence)
