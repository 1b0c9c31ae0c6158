"""Fits a model's confidence on questions with their own passages and with wrong ones."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from mrc_ds.data.examples import Example, answered_pairs, translations_on
from mrc_ds.runs.logits import Logits
from mrc_ds.runs.spec import USUAL_OVERLAP, Calibration
from mrc_ds.scoring.confidence import evidence, spans_among
from mrc_ds.scoring.decoder import decode
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.settings.groups import AnswerSettings

_TRIES = 20  # to find a wrong passage that lacks the answer
# How far each weight is expected to lie from its default. It keeps a fit on few questions near the defaults.
_LEEWAY = np.diag([5.0, 0.5, 0.5, 2.0, 5.0, 5.0])
# Most sets have no question in another script. That weight then follows the one of `overlap`, for which it stands in.
_LEEWAY[5, 4] = USUAL_OVERLAP * _LEEWAY[4, 4]
MOST_QUESTIONS = 1000


class Outcomes(NamedTuple):
    """Of the best span for each pair of a question and a passage."""

    rows: np.ndarray  # see `evidence`
    right: np.ndarray  # its exact match

    @classmethod
    def of(cls, logits: Logits, examples: Sequence[Example], settings: AnswerSettings, scorer: Scorer) -> "Outcomes":
        decoded = decode(logits, [example.context for example in examples], settings)
        best = [next((span.text for span in spans_among(answers)), "") for answers in decoded.answers]
        # One span is right if it is any part of an answer.
        apart = (replace(example, answer_parts=()) for example in examples)
        right = [scorer.score(e, text).exact_match * bool(e.references) for e, text in zip(apart, best, strict=True)]
        return cls(evidence(decoded, examples, settings), np.array(right))


def with_wrong_passages(examples: Sequence[Example], most: int) -> dict[int, Example]:
    """Up to `most` of the labelled questions, by their places, each with another passage that lacks an answer.

    A retriever's mistakes are often on the subject, so every second one comes from the same article, if it can.
    """
    rng = np.random.default_rng(0)
    passages = list({example.context: example for example in examples}.values())
    articles: dict[str, list[Example]] = {}
    for passage in passages:
        articles.setdefault(passage.article, []).append(passage)
    labelled = [place for place, example in enumerate(examples) if example.references is not None]
    found, answered = {}, answered_pairs(examples)
    for number, place in enumerate(rng.permutation(labelled)[:most].tolist()):
        asked = examples[place]
        pools = [articles.get(asked.article, passages), passages][number % 2 :]
        for other in (pool[at] for pool in pools for at in rng.integers(len(pool), size=_TRIES)):
            answers = (reference.text for reference in asked.references or () if reference.text)
            is_right = other.context == asked.context or (asked.question, other.context) in answered
            if not is_right and not any(text in other.context for text in answers):
                translations = translations_on(asked, other)
                found[place] = replace(asked, context=other.context, references=(), translations=translations)
                break
    return found


def fit(rows: np.ndarray, right: np.ndarray) -> Calibration:
    """A logistic regression, drawn towards the defaults."""
    defaults = np.array(astuple(Calibration()))

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        odds = rows @ (defaults + _LEEWAY @ change)
        value = (np.logaddexp(0, odds) - right * odds).sum() + change @ change / 2
        return value, (expit(odds) - right) @ rows @ _LEEWAY + change

    return Calibration(*(defaults + _LEEWAY @ minimize(loss, np.zeros(len(defaults)), jac=True).x).tolist())


def paired(own: Outcomes, wrong: Outcomes, places: list[int]) -> Outcomes:
    """Each question with its own passage, and then each with its wrong one. `wrong` has those at `places` in `own`."""
    return Outcomes(*(np.concatenate([mine[places], other]) for mine, other in zip(own, wrong, strict=True)))
