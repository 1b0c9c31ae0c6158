"""`--negatives`: a reader that has seen only right passages is too sure in wrong ones, so it is shown some."""

from collections.abc import Sequence
from dataclasses import replace

from mrc_ds.data.examples import Example, Kind, answered_pairs, translations_on
from mrc_ds.search.words import WRITER_BYTES, WordIndex

_FURTHER = 10  # passages that are searched beyond those wanted, as some will hold the answer


def wrong_passages(examples: Sequence[Example], count: int) -> list[Example]:
    """For each question whose answer is a span: the same question on the best other passages of these examples.

    One that holds the text of an answer may be right too, and is passed over. So is one with an answer of its own.
    """
    passages, words = list({example.context: example for example in examples}.values()), WordIndex(None)
    writer = words.engine.writer(WRITER_BYTES, 1)
    for number, passage in enumerate(passages):
        writer.add_document(words.entry(passage.context, "", number, str(number).encode()))
    writer.commit()
    writer.wait_merging_threads()
    words.engine.reload()
    wrong, answered = [], answered_pairs(examples)
    for asked in (example for example in examples if example.kind is Kind.SPAN):
        answers = [reference.text.casefold() for reference in asked.references or () if reference.text]
        hits = sorted((-score, int(entry["row"][0])) for score, entry in words.search(asked.question, count + _FURTHER))
        others = (passages[n] for _, n in hits if (asked.question, passages[n].context) not in answered)
        lacking = [other for other in others if not any(text in other.context.casefold() for text in answers)]
        for number, other in enumerate(lacking[:count], 1):
            bare = Example(f"{asked.id}:wrong-{number}", asked.question, other.context, (), asked.article)
            wrong.append(replace(bare, translations=translations_on(asked, other)))
    return wrong
