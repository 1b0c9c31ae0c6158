"""Gives each answer the sentence in which it stands, by which a person checks it."""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from functools import lru_cache

from mrc_ds.data.examples import NOWHERE
from mrc_ds.data.sentences import sentence_ends
from mrc_ds.outputs.answer import Answer

_BLOCK = 1000  # characters. Of a long passage, only the blocks that an answer touches and their neighbours are split


_sentence_ends = lru_cache(maxsize=64)(sentence_ends)


def with_sentence(answer: Answer, context: str) -> Answer:
    if answer.start == NOWHERE:
        return answer
    offset = max(answer.start // _BLOCK - 1, 0) * _BLOCK
    ends = _sentence_ends(context[offset : (answer.end // _BLOCK + 2) * _BLOCK])
    start = offset + ends[bisect_right(ends, answer.start - offset) - 1]
    end = offset + ends[bisect_left(ends, answer.end - offset)]
    before, after = context[start : answer.start].lstrip(), context[answer.end : end].rstrip()
    return replace(answer, sentence=before + answer.text + after, sentence_start=answer.start - len(before))
