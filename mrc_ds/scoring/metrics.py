"""Exact match and F1 of a set of answers, and the choice of the metric that suits the data."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from mrc_ds.data.examples import Example
from mrc_ds.data.words import UNSPACED
from mrc_ds.scoring.rules import HAN, METRICS, Score
from mrc_ds.settings.groups import MetricSettings

log = logging.getLogger(__name__)

MIXED = "mixed"  # stands for a metric in the results of a set whose passages each have their own
_HANGUL = "\uac00-\ud7a3\u1100-\u11ff"
_TEXT_OF = {"cmrc": "Chinese", "korquad": "Korean", "mlqa": "written without spaces", "squad": "written with spaces"}


class Scorer(NamedTuple):
    metric: str
    language: str | None = None

    @classmethod
    def for_data(cls, examples: Sequence[Example], settings: MetricSettings) -> "Scorer":
        if settings.metric != "auto":
            return cls(settings.metric, settings.language)
        if settings.language:
            metric, reason = "korquad" if _code(settings.language) == "ko" else "mlqa", "a language is given"
        else:
            metric, reason = _metric_for_set(examples)
        log.info("Scoring with the %s metric, as %s.", metric, reason)
        return cls(metric, settings.language)

    def metric_of(self, example: Example) -> str:
        return _metric_for_text(example.context) if self.metric == MIXED else self.metric

    def score(self, example: Example, prediction: str | None) -> Score:
        """A missing prediction scores 0, and so does any for a question that nobody has labelled."""
        if prediction is None or example.references is None:
            return Score(0.0, 0.0)
        references = [reference.text for reference in example.references]
        return METRICS[self.metric_of(example)].score(prediction, references, _code(self.language))

    def scores(self, examples: Sequence[Example], predictions: Mapping[str, str]) -> list[Score]:
        return [self.score(example, predictions.get(example.id)) for example in examples]

    def metrics(self, examples: Sequence[Example], predictions: Mapping[str, str]) -> dict[str, Any]:
        """Questions that nobody has labelled are counted, and take no part in the scores."""
        asked, examples = len(examples), labelled(examples)
        scores = self.scores(examples, predictions)
        missing = sum(example.id not in predictions for example in examples)
        metrics = {**summary(scores), "missing": missing, "metric": self.metric}
        if asked > len(examples):
            metrics["unlabelled"] = asked - len(examples)
        if self.language:
            metrics["language"] = self.language
        parts: dict[str, list[Score]] = {}
        for example, score in zip(examples, scores, strict=True):
            parts.setdefault("unanswerable" if example.references == () else "answerable", []).append(score)
            if self.metric == MIXED:
                parts.setdefault(self.metric_of(example), []).append(score)
            elif example.domain in METRICS[self.metric].domains:
                parts.setdefault(example.domain, []).append(score)
        if "unanswerable" not in parts:
            del parts["answerable"]
        return metrics | {name: summary(part) for name, part in sorted(parts.items())}


def labelled(examples: Sequence[Example]) -> list[Example]:
    return [example for example in examples if example.is_scored]


def summary(scores: Sequence[Score]) -> dict[str, Any]:
    exact_match, f1 = (100 * sum(values) / len(scores) for values in zip(*scores, strict=True))
    return {"exact_match": exact_match, "f1": f1, "total": len(scores)}


def _code(language: str | None) -> str:
    """`de` for `de-CH`."""
    return re.split("[-_]", language or "")[0].lower()


def _metric_for_set(examples: Sequence[Example]) -> tuple[str, str]:
    """The metric, and the reason for it."""
    if all(example.domain in METRICS["cjrc"].domains for example in examples):
        return "cjrc", "the data has CJRC's layout"
    chosen = [_metric_for_text(example.context) for example in examples]
    counts = Counter(chosen).most_common()
    main = counts[0][0]
    # A set in one language has the odd passage that is full of foreign names, and must keep its one official metric.
    # Such passages are few, and their questions are in the set's language.
    others = [(example, metric) for example, metric in zip(examples, chosen, strict=True) if metric != main]
    if len(others) > 0.05 * len(examples) or any(_metric_for_text(e.question) == metric for e, metric in others):
        shares = ", ".join(f"{metric} for {count} questions" for metric, count in counts)
        return MIXED, f"the passages are in several languages: {shares}"
    return main, f"the text is mostly {_TEXT_OF[main]}"


@lru_cache(maxsize=1 << 14)
def _metric_for_text(text: str) -> str:
    """By its main script. A word of a script with spaces counts as much as one character of the others."""
    han, hangul, unspaced = (len(re.findall(f"[{script}]", text)) for script in (HAN, _HANGUL, UNSPACED))
    words = len(re.findall(rf"[^\W\d{UNSPACED}{_HANGUL}]+", text))
    if hangul > max(words, unspaced):
        return "korquad"
    if unspaced <= words:
        return "squad"
    return "cmrc" if han > 3 * (unspaced - han) else "mlqa"
