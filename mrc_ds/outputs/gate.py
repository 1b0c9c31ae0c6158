"""The aligned gate (ours): how far a translation's answer moves the target's logits.

    logits(i) = a · own_logits(i) + [x(i), x(i − 1), x(i + 1)] G

x(i) says how strongly token i aligns with the start, the end and the inside of the translation's answer. Each language
has its own a and G [9, 2], which are stored as one list of 19 numbers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from mrc_ds.data.examples import Example
from mrc_ds.runs.logits import EVIDENCE, Logits
from mrc_ds.settings.groups import WHOLE_GATE, AnswerSettings

_START, _END, _INSIDE, _INSIDE_BEFORE, _INSIDE_AFTER = 0, 1, 2, 5, 8  # among the nine numbers of evidence
_LEEWAY = 0.25  # how far each number is expected to lie from its unfitted value. It keeps a fit on few questions sane
_MOST_QUESTIONS = 2000  # of a fit


class Gate(NamedTuple):
    own: float  # a
    weights: np.ndarray  # G: [9, 2]

    @classmethod
    def of(cls, numbers: Sequence[float] | np.ndarray) -> "Gate":
        return cls(numbers[0], np.reshape(numbers[1:], (EVIDENCE, 2)))

    @classmethod
    def patterned(cls, own: float, edge: float, step: float) -> "Gate":
        """An answer starts where the translation's starts and where its inside begins, and it ends likewise."""
        weights = np.zeros((EVIDENCE, 2))
        weights[[_START, _INSIDE, _INSIDE_BEFORE], 0] = weights[[_END, _INSIDE, _INSIDE_AFTER], 1] = edge, step, -step
        return cls(own, weights)

    def numbers(self) -> list[float]:
        return [float(self.own), *self.weights.ravel().tolist()]


UNFITTED = Gate.patterned(1.0, 0.5, 0.2)  # chosen on the parts `choose` and `fit` of benchmarks/translations


def gated_spans(logits: Logits, settings: AnswerSettings) -> np.ndarray:
    """[N, 2]: the start and end logits, as the mean over the gates of a question's translations that are like enough.

    A question that has none keeps its own, to the bit.
    """
    carried, strength = logits.carried, settings.xlrc_carry_weight / WHOLE_GATE
    if carried is None or not settings.xlrc_carry or not strength:
        return logits.spans
    trusted = carried.likeness[_question_of_each_token(logits)] >= settings.xlrc_carry_floor  # [N, L]
    shares = trusted / np.maximum(trusted.sum(axis=1, keepdims=True), 1)
    spans = logits.spans.copy()
    for place, language in enumerate(carried.languages):
        gate = Gate.of(settings.gates[language]) if language in settings.gates else UNFITTED
        change = (gate.own**strength - 1) * logits.spans + strength * carried.evidence[:, place] @ gate.weights
        spans += shares[:, place, None] * change
    return spans


def _question_of_each_token(logits: Logits) -> np.ndarray:
    return np.repeat(logits.window_question, np.diff(logits.window_offsets))


def fit_gates(logits: Logits, examples: Sequence[Example], floor: float) -> dict[str, list[float]]:
    """For each language that has questions to learn from: those with a span as their answer, and a like translation."""
    if logits.carried is None:
        return {}
    question, is_label = _question_of_each_token(logits), _labels(logits, examples)
    has_labels = np.all([np.bincount(question, side, len(examples)) > 0 for side in is_label.T], axis=0)
    gates = {}
    for place, language in enumerate(logits.carried.languages):
        usable = np.flatnonzero(has_labels & (logits.carried.likeness[:, place] >= floor))
        if language and len(usable):
            rows = np.isin(question, np.random.default_rng(0).permutation(usable)[:_MOST_QUESTIONS])
            evidence = logits.carried.evidence[rows, place].astype(float)
            gates[language] = _fit(logits.spans[rows], evidence, is_label[rows], question[rows]).numbers()
    return gates


def _labels(logits: Logits, examples: Sequence[Example]) -> np.ndarray:
    """[N, 2]: whether a token holds the first character of a reference, and the last."""
    is_label = np.zeros(logits.spans.shape, bool)
    bounds = logits.window_offsets[np.searchsorted(logits.window_question, np.arange(len(examples) + 1))]
    for example, rows in zip(examples, map(slice, bounds, bounds[1:]), strict=True):
        for span in example.spans:
            places = np.array([span.start, span.end - 1])
            is_label[rows] |= (logits.char_starts[rows, None] <= places) & (places < logits.char_ends[rows, None])
    return is_label


def _fit(spans: np.ndarray, evidence: np.ndarray, is_label: np.ndarray, question: np.ndarray) -> Gate:
    """By the span loss, with one softmax over all of a question's windows, drawn towards the unfitted gate."""
    _, firsts, question = np.unique(question, return_index=True, return_inverse=True)
    unfitted = np.array(UNFITTED.numbers())

    def log_total(values: np.ndarray) -> np.ndarray:
        """[questions, 2]: the log of the sum of exp over each question's tokens."""
        peaks = np.maximum.reduceat(values, firsts)
        found: np.ndarray = peaks + np.log(np.add.reduceat(np.exp(values - peaks[question]), firsts))
        return found

    def loss(numbers: np.ndarray) -> tuple[float, np.ndarray]:
        gate, strayed = Gate.of(numbers), (numbers - unfitted) / _LEEWAY
        gated = gate.own * spans + evidence @ gate.weights
        of_labels = np.where(is_label, gated, -np.inf)
        everything, labels = log_total(gated), log_total(of_labels)
        errors = np.exp(gated - everything[question]) - np.exp(of_labels - labels[question])
        gradient = np.append((errors * spans).sum(), evidence.T @ errors)
        return (everything - labels).sum() + strayed @ strayed / 2, gradient + strayed / _LEEWAY

    bounds = [(0, None), *[(None, None)] * (len(unfitted) - 1)]  # the target's own logits never count against a token
    return Gate.of(minimize(loss, unfitted, jac=True, bounds=bounds).x)
