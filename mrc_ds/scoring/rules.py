"""How each metric scores one answer. `METRICS`, at the end, holds all that differs between them."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

from mrc_ds.data.words import UNSPACED

HAN = "\u4e00-\u9fa5"  # as CMRC's scorer has it
_CMRC_DROPPED = str.maketrans("", "", "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")
# The official scorer's NLTK 3.4.4 does not split at long dashes. Later ones do, unless they see another character.
_HIDE_DASHES = str.maketrans("\u2012\u2013\u2014\u2015", "\uf8f2\uf8f3\uf8f4\uf8f5")
_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_KORQUAD_SPACES = str.maketrans(dict.fromkeys("'\"‘’《》<>〈〉()", " "))
_ARTICLES = {
    "en": r"\b(a|an|the)\b",
    "es": r"\b(un|una|unos|unas|el|la|los|las)\b",
    "de": r"\b(ein|eine|einen|einem|eines|einer|der|die|das|den|dem|des)\b",
    "vi": r"\b(của|là|cái|chiếc|những)\b",
    "fr": r"\b(le|la|les|du|des|au|aux|un|une)\b",
    "ar": "ال",
}


class Score(NamedTuple):
    exact_match: float
    f1: float


# Normalising: each takes the text and its language, and gives what exact match compares.


def _squad_text(text: str, language: str) -> str:
    return " ".join(re.sub(_ARTICLES["en"], " ", text.lower().translate(_ASCII_PUNCTUATION)).split())


def _mlqa_text(text: str, language: str) -> str:
    text = "".join(c for c in text.lower().translate(_ASCII_PUNCTUATION) if unicodedata.category(c)[0] != "P")
    if language in _ARTICLES:
        text = re.sub(_ARTICLES[language], " ", text)
    return " ".join(re.findall(rf"[{UNSPACED}]|[^\s{UNSPACED}]+", text))


def _cmrc_text(text: str, language: str) -> str:
    return text.lower().strip().translate(_CMRC_DROPPED)


def _letters_and_digits(text: str, language: str) -> str:
    return "".join(c for c in text.lower() if c.isalpha() or c.isdigit())


def _korquad_text(text: str, language: str) -> str:
    return " ".join(text.translate(_KORQUAD_SPACES).lower().translate(_ASCII_PUNCTUATION).split())


# Splitting a normalised text into the tokens that F1 counts.


def _characters(text: str) -> list[str]:
    return list(text.replace(" ", ""))


def _characters_and_nltk_words(text: str) -> list[str]:
    pieces = re.findall(f"([{HAN}])|([^{HAN}]+)", text)
    return [token for han, run in pieces for token in ([han] if han else _nltk_words(run))]


@lru_cache(maxsize=1 << 16)
def _nltk_words(run: str) -> list[str]:
    if run.isascii() and run.isdigit():
        return [run]
    from nltk.tokenize import word_tokenize

    # With preserve_line it needs no sentence model, so there is nothing to download.
    words: list[str] = word_tokenize(run.translate(_HIDE_DASHES), preserve_line=True)
    return words


# Counting the tokens that two answers share.


def _in_any_order(predicted: list[str], gold: list[str]) -> int:
    return sum((Counter(predicted) & Counter(gold)).values())


def _longest_run(predicted: list[str], gold: list[str]) -> int:
    return SequenceMatcher(None, predicted, gold, autojunk=False).find_longest_match().size


# Making one score from those against each reference.


def _best(scores: Sequence[Score]) -> Score:
    return Score(max(score.exact_match for score in scores), max(score.f1 for score in scores))


def _each_left_out_in_turn(scores: Sequence[Score]) -> Score:
    if len(scores) == 1:
        return scores[0]
    rounds = [_best([*scores[:left_out], *scores[left_out + 1 :]]) for left_out in range(len(scores))]
    return Score(*(sum(values) / len(rounds) for values in zip(*rounds, strict=True)))


class Rules(NamedTuple):
    normalise: Callable[[str, str], str]
    split: Callable[[str], list[str]]
    shared: Callable[[list[str], list[str]], int] = _in_any_order
    over_references: Callable[[Sequence[Score]], Score] = _best
    drops_empty_references: bool = False  # those of which normalising leaves nothing, such as "the"
    f1_of_two_empty_texts: float = 1.0
    domains: tuple[str, ...] = ()  # which are also reported apart

    def score(self, prediction: str, references: Sequence[str], language: str = "") -> Score:
        predicted, *gold = (self.normalise(text, language) for text in (prediction, *references))
        if self.drops_empty_references:
            gold = [text for text in gold if text]
        if not gold:  # the question has no answer
            return Score(float(not predicted), float(not predicted))
        tokens = self.split(predicted)
        by_text = {text: Score(float(predicted == text), self._f1(tokens, self.split(text))) for text in set(gold)}
        return self.over_references([by_text[text] for text in gold])

    def _f1(self, predicted: list[str], gold: list[str]) -> float:
        if not predicted and not gold:
            return self.f1_of_two_empty_texts
        return 2 * self.shared(predicted, gold) / (len(predicted) + len(gold))


METRICS = {
    "squad": Rules(_squad_text, str.split, drops_empty_references=True),
    "mlqa": Rules(_mlqa_text, str.split, drops_empty_references=True),
    "cmrc": Rules(_cmrc_text, _characters_and_nltk_words, shared=_longest_run, f1_of_two_empty_texts=0.0),
    "drcd": Rules(_letters_and_digits, _characters),
    "cjrc": Rules(
        _letters_and_digits, _characters, over_references=_each_left_out_in_turn, domains=("civil", "criminal")
    ),
    "korquad": Rules(_korquad_text, _characters, f1_of_two_empty_texts=0.0),
}
