"""One ranking of distinct answers over several passages."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from operator import attrgetter

from mrc_ds.data.examples import NOWHERE
from mrc_ds.data.words import whole_words
from mrc_ds.outputs.answer import Answer
from mrc_ds.scoring.quotation import with_sentence

SPANS_PER_ANSWER = 50  # to decode for each answer that is wanted, as most are variants of a better one


def rank_across(passages: Sequence[tuple[int, str, list[Answer]]], top_k: int) -> list[Answer]:
    """`passages` has each one's number, text and decoded answers. Among equals, the earlier wins.

    A passage gives only the answers that it ranks above no answer.
    """
    offered = [
        (number, text, answer)
        for number, text, answers in passages
        for answer in takewhile(attrgetter("text"), answers)
    ]
    kept: list[Answer] = []
    seen: set[str] = set()  # the answers' texts
    taken: dict[str, list[tuple[int, int]]] = {}  # by passage: the spans that are kept, or that repeat a kept text
    for number, text, answer in sorted(offered, key=lambda item: -item[2].confidence):
        if answer.start != NOWHERE:
            start, end = whole_words(text, answer.start, answer.end)
            if any(start < last and first < end for first, last in taken.setdefault(text, [])):
                continue
            taken[text].append((start, end))
            answer = with_sentence(replace(answer, text=text[start:end], start=start, end=end), text)
        if (plain := " ".join(answer.text.casefold().split())) not in seen:
            seen.add(plain)
            kept.append(replace(answer, passage=number))
        if len(kept) == top_k:
            break
    return kept
