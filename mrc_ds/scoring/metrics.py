"""Exact match and F1 of a set of answers, and the choice of the metric that suits the data."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mrc_ds.data.examples import Example, any_has_parts
from mrc_ds.data.words import UNSPACED
from mrc_ds.scoring.multispan import Tally, f1_scores, precision_and_recall
from mrc_ds.scoring.rules import HAN, METRICS, Score
from mrc_ds.settings.groups import MetricSettings

log = logging.getLogger(__name__)

Prediction = str | Sequence[str]  # a text, or the texts of its parts
MULTISPAN = "multispan"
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
        if any_has_parts(examples):
            metric, reason = MULTISPAN, "some answers have several spans"
        elif settings.language:
            metric, reason = "korquad" if _code(settings.language) == "ko" else "mlqa", "a language is given"
        else:
            metric, reason = _metric_for_set(examples)
        log.info("Scoring with the %s metric, as %s.", metric, reason)
        return cls(metric, settings.language)

    def metric_of(self, example: Example) -> str:
        return _metric_for_text(example.context) if self.metric == MIXED else self.metric

    def score(self, example: Example, prediction: Prediction | None) -> Score:
        """A missing prediction scores 0, and so does any for a question that nobody has labelled.

        A metric of single texts joins the parts of each side with spaces.
        """
        if prediction is None or example.references is None:
            return Score(0.0, 0.0)
        if self.metric == MULTISPAN:
            return Tally(*self.tally(example, prediction)).score
        references = [" ".join(part.text for part in parts) for parts in example.answers]
        return METRICS[self.metric_of(example)].score(" ".join(texts_of(prediction)), references, _code(self.language))

    def scores(self, examples: Sequence[Example], predictions: Mapping[str, Prediction]) -> list[Score]:
        return [self.score(example, predictions.get(example.id)) for example in examples]

    def tally(self, example: Example, prediction: Prediction | None) -> tuple[float, ...]:
        """What a question adds to the sums from which `totals` scores a set. Mostly, that is its score."""
        if self.metric != MULTISPAN:
            return self.score(example, prediction)
        parts = None if prediction is None or example.references is None else texts_of(prediction)
        return Tally.of(parts, [[part.text for part in answer] for answer in example.answers if answer[0].text])

    def totals(self, sums: np.ndarray, questions: int | np.ndarray) -> np.ndarray:
        """EM and F1 as percentages [..., 2], from the summed tallies of so many questions."""
        return 100 * f1_scores(sums) if self.metric == MULTISPAN else 100 * sums / questions

    def summary(self, examples: Sequence[Example], predictions: Mapping[str, Prediction]) -> dict[str, Any]:
        return self._summary([self.tally(example, predictions.get(example.id)) for example in examples])

    def _summary(self, tallies: Sequence[tuple[float, ...]]) -> dict[str, Any]:
        sums = np.array([sum(values) for values in zip(*tallies, strict=True)])
        found = dict(zip(Score._fields, self.totals(sums, len(tallies)).tolist(), strict=True))
        if self.metric == MULTISPAN:
            for name, (exact, overlap) in zip(("precision", "recall"), precision_and_recall(sums), strict=True):
                found |= {f"exact_match_{name}": 100 * float(exact), f"overlap_{name}": 100 * float(overlap)}
        return found | {"total": len(tallies)}

    def metrics(self, examples: Sequence[Example], predictions: Mapping[str, Prediction]) -> dict[str, Any]:
        """Questions that nobody has labelled are counted, and take no part in the scores."""
        asked, examples = len(examples), labelled(examples)
        tallies = [self.tally(example, predictions.get(example.id)) for example in examples]
        missing = sum(example.id not in predictions for example in examples)
        metrics = {**self._summary(tallies), "missing": missing, "metric": self.metric}
        if asked > len(examples):
            metrics["unlabelled"] = asked - len(examples)
        if written := sum(bool(example.written_by) for example in examples):
            metrics["model_labelled"] = written
        if self.language:
            metrics["language"] = self.language
        groups: dict[str, list[tuple[float, ...]]] = {}
        for example, tally in zip(examples, tallies, strict=True):
            for name in self._groups_of(example):
                groups.setdefault(name, []).append(tally)
        if "unanswerable" not in groups:
            del groups["answerable"]
        return metrics | {name: self._summary(group) for name, group in sorted(groups.items())}

    def _groups_of(self, example: Example) -> list[str]:
        """The groups of questions that are also reported apart."""
        names = ["unanswerable" if example.references == () else "answerable"]
        if self.metric == MIXED:
            return [*names, self.metric_of(example)]
        if self.metric == MULTISPAN:
            return [*names, "several_spans" if example.has_parts else "one_span"] if example.references else names
        return [*names, example.domain] if example.domain in METRICS[self.metric].domains else names


def texts_of(prediction: Prediction) -> list[str]:
    """An empty text is no answer, so it is no part either."""
    return [text for text in ([prediction] if isinstance(prediction, str) else prediction) if text]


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
