"""Exact match and F1, as each data set's official scorer computes them."""

import logging
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any, NamedTuple

from mrc_ds.data.examples import Example
from mrc_ds.data.words import KANA, UNSPACED
from mrc_ds.settings.groups import MetricSettings

log = logging.getLogger(__name__)

_HAN = "\u4e00-\u9fa5"
_CMRC_DROPPED = str.maketrans("", "", "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")
# The official scorer's NLTK 3.4.4 does not split at long dashes. Later ones do, unless they see another character.
_HIDE_DASHES = str.maketrans("\u2012\u2013\u2014\u2015", "\uf8f2\uf8f3\uf8f4\uf8f5")
_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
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


def _f1(common: int, predicted: int, gold: int) -> float:
    return 2 * common / (predicted + gold) if common else 0.0


def _bag_score(predicted: Sequence[str], gold: Sequence[str]) -> Score:
    if not predicted or not gold:
        return Score(float(predicted == gold), float(predicted == gold))
    common = sum((Counter(predicted) & Counter(gold)).values())
    return Score(float(predicted == gold), _f1(common, len(predicted), len(gold)))


def _best(scores: Sequence[Score]) -> Score:
    return Score(max(score.exact_match for score in scores), max(score.f1 for score in scores))


def _word_score(prediction: str, references: Sequence[str], words: Callable[[str], list[str]]) -> Score:
    predicted = words(prediction)
    gold = [found for found in map(words, references) if found] or [[]]
    return _best([_bag_score(predicted, reference) for reference in gold])


def _squad_words(text: str) -> list[str]:
    return re.sub(_ARTICLES["en"], " ", text.lower().translate(_ASCII_PUNCTUATION)).split()


def _mlqa_words(text: str, language: str | None) -> list[str]:
    text = "".join(c for c in text.lower().translate(_ASCII_PUNCTUATION) if unicodedata.category(c)[0] != "P")
    if articles := _ARTICLES.get(re.split("[-_]", language or "")[0].lower()):
        text = re.sub(articles, " ", text)
    return re.findall(rf"[{UNSPACED}]|[^\s{UNSPACED}]+", text)


@lru_cache(maxsize=1 << 16)
def _nltk_words(run: str) -> list[str]:
    if run.isascii() and run.isdigit():
        return [run]
    from nltk.tokenize import word_tokenize

    # With preserve_line it needs no sentence model, so there is nothing to download.
    words: list[str] = word_tokenize(run.translate(_HIDE_DASHES), preserve_line=True)
    return words


def _cmrc_tokens(text: str) -> list[str]:
    pieces = re.findall(f"([{_HAN}])|([^{_HAN}]+)", text)
    return [token for han, run in pieces for token in ([han] if han else _nltk_words(run))]


def _cmrc_score(prediction: str, references: Sequence[str]) -> Score:
    predicted, *gold = (text.lower().strip().translate(_CMRC_DROPPED) for text in (prediction, *references))
    if not gold:  # CMRC has no unanswerable questions, but users' Chinese data may
        return Score(float(not predicted), float(not predicted))
    tokens, scores = _cmrc_tokens(predicted), []
    for reference in dict.fromkeys(gold):
        wanted = _cmrc_tokens(reference)
        run = SequenceMatcher(None, tokens, wanted, autojunk=False).find_longest_match().size
        scores.append(Score(float(predicted == reference), _f1(run, len(tokens), len(wanted))))
    return _best(scores)


def _cjrc_score(prediction: str, references: Sequence[str]) -> Score:
    predicted, *gold = ([c for c in text.lower() if c.isalpha() or c.isdigit()] for text in (prediction, *references))
    scores = [_bag_score(predicted, reference) for reference in gold or [[]]]
    if len(scores) == 1:
        return scores[0]
    rounds = [_best(scores[:left_out] + scores[left_out + 1 :]) for left_out in range(len(scores))]
    return Score(*(sum(values) / len(rounds) for values in zip(*rounds, strict=True)))


class Scorer(NamedTuple):
    metric: str
    language: str | None = None

    @classmethod
    def for_data(cls, examples: Sequence[Example], settings: MetricSettings) -> "Scorer":
        if settings.metric != "auto":
            return cls(settings.metric, settings.language)
        metric, reason = ("mlqa", "a language is given") if settings.language else _metric_for(examples)
        log.info("Scoring with the %s metric, as %s.", metric, reason)
        return cls(metric, settings.language)

    def score(self, example: Example, prediction: str | None) -> Score:
        """A missing prediction scores 0, and so does a question that nobody has labelled."""
        if prediction is None or example.references is None:
            return Score(0.0, 0.0)
        references = [reference.text for reference in example.references]
        if self.metric == "cmrc":
            return _cmrc_score(prediction, references)
        if self.metric == "cjrc":
            return _cjrc_score(prediction, references)
        if self.metric == "squad":
            return _word_score(prediction, references, _squad_words)
        return _word_score(prediction, references, lambda text: _mlqa_words(text, self.language))

    def scores(self, examples: Sequence[Example], predictions: Mapping[str, str]) -> list[Score]:
        return [self.score(example, predictions.get(example.id)) for example in examples]

    def metrics(self, examples: Sequence[Example], predictions: Mapping[str, str]) -> dict[str, Any]:
        scores = self.scores(examples, predictions)
        missing = sum(example.id not in predictions for example in examples)
        metrics = {**summary(scores), "missing": missing, "metric": self.metric}
        if self.language:
            metrics["language"] = self.language
        parts: dict[str, list[Score]] = {}
        for example, score in zip(examples, scores, strict=True):
            parts.setdefault("unanswerable" if example.references == () else "answerable", []).append(score)
            if self.metric == "cjrc" and example.domain in ("civil", "criminal"):
                parts.setdefault(example.domain, []).append(score)
        if "unanswerable" not in parts:
            del parts["answerable"]
        return metrics | {name: summary(part) for name, part in sorted(parts.items())}


def summary(scores: Sequence[Score]) -> dict[str, Any]:
    exact_match, f1 = (100 * sum(values) / len(scores) for values in zip(*scores, strict=True))
    return {"exact_match": exact_match, "f1": f1, "total": len(scores)}


def _metric_for(examples: Sequence[Example]) -> tuple[str, str]:
    if all(example.domain in ("civil", "criminal") for example in examples):
        return "cjrc", "the data has CJRC's layout"
    sample = " ".join(example.context[:1000] for example in examples[:: len(examples) // 500 + 1])
    han, kana, unspaced = (len(re.findall(f"[{script}]", sample)) for script in (_HAN, KANA, UNSPACED))
    words = len(re.findall(rf"[^\W\d{UNSPACED}]+", sample))
    if han > words + unspaced - han and han > 10 * kana:
        return "cmrc", "the text is mostly Chinese"
    if unspaced > words:
        return "mlqa", "the text is mostly written without spaces"
    return "squad", "the text is mostly written with spaces"
