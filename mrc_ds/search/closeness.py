"""BM25 does not know where in a passage a word stands. An answer is likelier where the question's words stand together.

So the best passages get a second look, in the manner of Metzler and Croft's (2005) sequential dependence model.
Chinese and its like gain nothing by it, as their pairs of characters are searched already.
"""

import re
from collections.abc import Iterable
from itertools import pairwise
from math import fsum

from mrc_ds.search.words import WordIndex

_PAIR_WEIGHT = 0.15  # docs/collections.md says on what it was chosen
# A cut after an abbreviation costs little here, and the exact `sentence_ends` would take most of a search's time.
_STOP = re.compile(r"[.!?]\s|[。！？]|\n\n")


class Closeness:
    def __init__(self, words: WordIndex, question: str) -> None:
        searched = set(words.terms_of(question))
        self._words, asked = words, [word for word in words.words_in(question) if word in searched]
        self._rarity, self._pairs = {term: words.rarity(term) for term in asked}, set(pairwise(asked))

    def of(self, text: str) -> float:
        """What is added to a passage's BM25: for the question's words in its best sentence, and for each two
        neighbours of the question that are neighbours here too."""
        if not self._rarity:  # as for a question that is all in Chinese
            return 0.0
        sentences = list(map(self._words.words_in, _STOP.split(text)))
        together = max(self._worth(self._rarity.keys() & terms) for terms in sentences)
        pairs = self._pairs.intersection(pair for terms in sentences for pair in pairwise(terms))
        return together + _PAIR_WEIGHT * self._worth(term for pair in pairs for term in pair)

    def _worth(self, terms: Iterable[str]) -> float:
        return fsum(self._rarity[term] for term in terms)  # exact, so the order of a set cannot change a ranking
