"""Whether an exported model answers as well as the one that it came from."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.outputs.answer import Answer
from mrc_ds.outputs.parts import LEAST_CHANCE
from mrc_ds.runs.logits import Logits
from mrc_ds.scoring.metrics import Score, Scorer
from mrc_ds.scoring.results import Results, judge
from mrc_ds.settings.groups import MetricSettings
from mrc_ds.system.cache import sample_folder

SAMPLE_LANGUAGES = ("en", "zh", "ja")
_PASSAGES_JOINED = 3
_MOST_LOSS = 1.0  # points of F1, or without labels points of the expected exact match


class Verdict(NamedTuple):
    facts: dict[str, Any]
    fault: str | None  # what the exported model does wrong, if anything
    cure: str


class Comparison:
    """By F1 on labelled `examples`. If there are none, by whether the answers to our sample questions agree."""

    def __init__(self, original: Reader, examples: Sequence[Example], metric: MetricSettings) -> None:
        self._labelled = bool(examples)
        self._examples = examples or _hard_samples(original)
        self._scorer = Scorer.for_data(self._examples, metric)
        self._spec = original.for_data(self._examples).spec
        self._before = self._results(original)

    def judge(self, exported: Reader) -> Verdict:
        before, after, total = self._before, self._results(exported), len(self._examples)
        changed = sum(text != after.predictions[id] for id, text in before.predictions.items())
        if not self._labelled:
            loss = _expected_loss(before, after)
            facts: dict[str, Any] = {"sample_questions": total, "changed_answers": changed, "expected_loss": loss}
            fault = f"changes the answers to {changed} of {total} sample questions, an expected loss of {loss:.1f} EM"
            return Verdict(facts, fault if loss > _MOST_LOSS else None, "judge it on your own questions with --data")
        old, new = ({key: results.metrics[key] for key in Score._fields} for results in (before, after))
        change = {key: new[key] - old[key] for key in Score._fields}
        facts = {"total": total, "changed_answers": changed, "original": old, "exported": new, "change": change}
        fault = f"loses more than {_MOST_LOSS:g} F1, from {old['f1']:.2f} to {new['f1']:.2f} on {total:,} questions"
        cure = "if these are under a thousand, where chance alone can cost a point, judge it on more"
        return Verdict(facts, fault if -change["f1"] > _MOST_LOSS else None, cure)

    def _results(self, reader: Reader) -> Results:
        logits = logits_of(reader.with_spec(self._spec), self._examples)
        return judge(self._examples, logits, self._spec.answers, self._scorer, calibration=self._spec.calibration)


def _expected_loss(before: Results, after: Results) -> float:
    """The points of exact match that the changed answers cost, if the original's probabilities are right.

    Where the original was torn between two answers, any rounding may tip it, and that costs next to nothing.
    """
    lost = 0.0
    parts = zip(before.decoded.parts, after.decoded.parts, strict=True)
    for old, new, (old_parts, new_parts) in zip(before.decoded.answers, after.decoded.answers, parts, strict=True):
        if max(len(old_parts), len(new_parts)) > 1:
            lost += _lost_parts(old_parts, new_parts)
        else:
            kept, taken = (sum(a.probability for a in old if a.text == chosen.text) for chosen in (old[0], new[0]))
            lost += max(kept - taken, 0)
    return 100 * lost / len(before.examples)


def _lost_parts(old: Sequence[Answer], new: Sequence[Answer]) -> float:
    """As a share of the answer. A part that only one side gives costs what it has above the bar for a part."""
    in_both = {part.text for part in old} & {part.text for part in new}
    changed = [part for part in (*old, *new) if part.text not in in_both]
    return sum(max(part.probability - LEAST_CHANCE, 0) for part in changed) / max(len(old), len(new))


def _hard_samples(reader: Reader) -> list[Example]:
    """Our sample questions in the language that the model reads best, as its guesses in another are easily tipped.

    Alone they are too easy to show any damage, so each gets its passage joined with others that are much like it.
    """

    def f1(language: str) -> float:
        examples = sample_questions("dev", language)
        scorer = Scorer.for_data(examples, MetricSettings())
        return float(judge(examples, logits_of(reader, examples), reader.spec.answers, scorer).metrics["f1"])

    language = max(SAMPLE_LANGUAGES, key=f1)
    examples = [*sample_questions("train", language), *sample_questions("dev", language)]
    passages = list(dict.fromkeys(example.context for example in examples))
    groups = [passages[first : first + _PASSAGES_JOINED] for first in range(0, len(passages), _PASSAGES_JOINED)]
    joined = {passage: " ".join(group) for group in groups for passage in group}
    return [Example(str(number), e.question, joined[e.context]) for number, e in enumerate(examples)]


@cache
def sample_questions(part: str, language: str) -> list[Example]:
    return read_files([sample_folder() / f"{part}.{language}.json"], Use.SCORE).examples


def logits_of(reader: Reader, examples: Sequence[Example]) -> Logits:
    logits = reader.logits(examples)
    assert logits is not None
    return logits
