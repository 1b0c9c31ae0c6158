"""Which place of a value answers the question, where a document has it in several.

The words around the right places are alike from one document to the next, and are often the question's own.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

from mrc_ds.data.words import UNSPACED

Span = tuple[int, int]

_NEAR = 100  # characters on each side of a place
_TERMS = re.compile(rf"(?=([{UNSPACED}]{{2}}))|([^\W\d_{UNSPACED}]{{3,}})")
_STEM = 5
_OF_THE_QUESTION = 1.5  # what a term gains, beside a weight of about 3 for one that stands near every right place
_SAMPLES = 50  # stretches of each document, which show how common a term is anywhere


def terms_of(text: str) -> set[str]:
    return {pair or word.removesuffix("s")[:_STEM] for pair, word in _TERMS.findall(text.casefold())}


def terms_near(text: str, span: Span) -> set[str]:
    reach = _NEAR // (3 if re.search(f"[{UNSPACED}]", text[max(span[0] - 9, 0) : span[1] + 9]) else 1)
    before, after = text[max(span[0] - reach, 0) : span[0]], text[span[1] : span[1] + reach // 2]
    return terms_of(before.rpartition("\n\n")[2]) | terms_of(after.partition("\n\n")[0])


class Cues:
    """What speaks for a place in one column. `learn` from each document, and then `settle`."""

    def __init__(self, question: str) -> None:
        self._asked = terms_of(question)
        self._anywhere: Counter[str] = Counter()
        self._stretches = 0
        self._values: list[list[set[str]]] = []  # for each value, the terms near each of its places
        self._weights: dict[str, float] = {}

    def learn(self, text: str, places: Sequence[Sequence[Span]]) -> None:
        for at in range(0, len(text), max(len(text) // _SAMPLES, _NEAR)):
            self._anywhere.update(terms_near(text, (at, at)))
            self._stretches += 1
        self._values += [[terms_near(text, span) for span in own] for own in places if own]

    def settle(self) -> None:
        """At first all of a value's places count alike. Then the best place of each teaches the weights again."""
        shares = [[1 / len(own)] * len(own) for own in self._values]
        for _ in range(3):
            near: dict[str, float] = Counter()  # type: ignore[assignment]
            for own, parts in zip(self._values, shares, strict=True):
                for terms, share in zip(own, parts, strict=True):
                    near.update(dict.fromkeys(terms, share))
            self._weights = {term: _OF_THE_QUESTION * self._rarity(term) for term in self._asked}
            for term, count in near.items():
                rate = max(count - 1, 0) / len(self._values)  # one value alone is no evidence
                surprise = max(math.log((rate + 0.01) / (self._anywhere[term] / self._stretches + 0.01)), 0)
                self._weights[term] = self._weights.get(term, 0) + math.sqrt(rate) * surprise
            best = [max(range(len(own)), key=lambda place: self._sum(own[place])) for own in self._values]
            shares = [
                [float(place == at) for place in range(len(own))] for own, at in zip(self._values, best, strict=True)
            ]

    def _rarity(self, term: str) -> float:
        return 1 - math.sqrt(self._anywhere[term] / (self._stretches + 1))

    def _sum(self, terms: set[str]) -> float:
        return math.fsum(self._weights.get(term, 0) for term in terms)

    def of_place(self, text: str, span: Span) -> float:
        return self._sum(terms_near(text, span))

    def of_passage(self, text: str) -> float:
        return self._sum(terms_of(text))
