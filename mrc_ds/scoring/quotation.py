"""Gives each answer the sentence in which it stands, by which a person checks it."""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from functools import lru_cache

from mrc_ds.data.examples import NOWHERE
from mrc_ds.data.sentences import sentence_spans
from mrc_ds.outputs.answer import Answer

_BLOCK = 1000  # characters. Of a long passage, only the blocks that an answer touches and their neighbours are split


@lru_cache(maxsize=64)
def _sentence_ends(text: str) -> list[int]:
    """The passage's language is not known, and half a sentence may say the opposite of the whole. So a full stop must
    end a sentence by the rules of English, with its abbreviations, and of German, with its ordinals."""
    english, german = ({end for _, end in sentence_spans(text, language)} for language in ("en", "de"))
    return sorted({0, len(text), *(english & german)})


def with_sentence(answer: Answer, context: str) -> Answer:
    if answer.start == NOWHERE:
        return answer
    offset = max(answer.start // _BLOCK - 1, 0) * _BLOCK
    ends = _sentence_ends(context[offset : (answer.end // _BLOCK + 2) * _BLOCK])
    start = offset + ends[bisect_right(ends, answer.start - offset) - 1]
    end = offset + ends[bisect_left(ends, answer.end - offset)]
    before, after = context[start : answer.start].lstrip(), context[answer.end : end].rstrip()
    return replace(answer, sentence=before + answer.text + after, sentence_start=answer.start - len(before))
