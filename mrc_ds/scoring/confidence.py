"""The chance that an answer is right, from one question and one passage alone, so that passages can be compared."""

import math
import re
from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from mrc_ds.data.examples import NOWHERE, Example
from mrc_ds.data.words import UNSPACED
from mrc_ds.runs.logits import Logits
from mrc_ds.runs.spec import Calibration
from mrc_ds.scoring.decoding import Answer, Decoded, decode
from mrc_ds.settings.groups import AnswerSettings

_NEAR = 300  # characters on each side of an answer
_STEM = 5  # characters of a word that are looked for, so that its ending may differ
_MOST_TERMS = 200
# Each pair of neighbours in a script without spaces, and the words of any other.
_TERMS = re.compile(rf"(?=([{UNSPACED}]{{2}}))|([^\W{UNSPACED}]+)")


def overlap(question: str, context: str, answer: Answer) -> float:
    """The share of the question's words that stand near the answer. Longer words, being rarer, count for more."""
    near = context[max(answer.start - _NEAR, 0) : answer.end + _NEAR].casefold()
    terms = [pair or word for pair, word in _TERMS.findall(question.casefold())[:_MOST_TERMS]]
    weights = [(min(len(term.encode()), 2 * _STEM), term[:_STEM] in near) for term in terms]
    return sum(weight for weight, found in weights if found) / max(sum(weight for weight, _ in weights), 1)


def spans_among(answers: Sequence[Answer]) -> list[Answer]:
    return [answer for answer in answers if answer.start != NOWHERE]


def evidence(decoded: Decoded, examples: Sequence[Example], settings: AnswerSettings) -> np.ndarray:
    """For each question's best span, what `Calibration` weighs, in its order. Zeros where there is no span."""
    rows = np.zeros((len(examples), len(astuple(Calibration()))))
    for question, (example, answers) in enumerate(zip(examples, decoded.answers, strict=True)):
        if spans := spans_among(answers)[: settings.n_best_size]:
            best, null = decoded.decisions.best[question], decoded.decisions.null[question]
            log_share = -np.logaddexp.reduce([span.score - spans[0].score for span in spans])
            rows[question] = 1, best, best - null, log_share, overlap(example.question, example.context, spans[0])
    return rows


def chances(rows: np.ndarray, calibration: Calibration | None) -> np.ndarray:
    """From the rows of `evidence`."""
    found: np.ndarray = np.exp(-np.logaddexp(0, -(rows * astuple(calibration or Calibration())).sum(axis=1)))
    return found


def confident_answers(
    logits: Logits,
    examples: Sequence[Example],
    settings: AnswerSettings,
    calibration: Calibration | None,
    at_least: int | None = None,
) -> Decoded:
    """As `decode`, with each answer's confidence, and with no answer first where that is under `min_confidence`."""
    decoded = decode(logits, [example.context for example in examples], settings, at_least)
    best = chances(evidence(decoded, examples, settings), calibration).tolist()
    ranked = [_with_confidence(*pair) for pair in zip(decoded.answers, best, strict=True)]
    for answers, null in zip(ranked, decoded.decisions.null.tolist(), strict=True):
        if answers[0].text and answers[0].confidence < settings.min_confidence:
            nothing = next((answer for answer in answers if not answer.text), Answer("", NOWHERE, NOWHERE, null, 0.0))
            answers[:] = [nothing, *(answer for answer in answers if answer.text)]
    return Decoded(ranked, decoded.decisions)


def _with_confidence(answers: list[Answer], chance: float) -> list[Answer]:
    """`chance` is the best span's. Another falls short of it as its score does, and can be right only in its stead."""
    rated, best, left = [], None, 1.0
    for a in answers:
        if a.start == NOWHERE:
            confidence = a.probability if a.text else 0.0  # a yes or no has the classifier's
            left -= confidence
        elif best is None:
            confidence, best = left * chance, a
        else:
            confidence = left * min(chance * math.exp(min(a.score - best.score, 0)), 1 - chance)
        rated.append(Answer(a.text, a.start, a.end, a.score, a.probability, confidence))
    return rated
