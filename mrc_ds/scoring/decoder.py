"""Chooses answers from logits, for all questions at once. It needs no encoder and no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mrc_ds.data.examples import NOWHERE, Kind
from mrc_ds.runs.logits import Logits
from mrc_ds.scoring.gate import gated_spans
from mrc_ds.scoring.tags import most_parts_in_a_window
from mrc_ds.settings.groups import AnswerSettings

_PAIRS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Answer:
    """`text` is `context[start:end]`. No answer is empty; a yes or no is `YES` or `NO`. Those start and end at -1."""

    text: str
    start: int
    end: int
    score: float
    probability: float  # a softmax over the candidates kept; for a yes or no, the classifier's
    confidence: float = 0.0  # the chance that it is right, comparable across passages; 0 for no answer
    passage: int = 0  # which of several passages it comes from
    calibrated: bool = False  # whether `confidence` was fitted for this model; if not, it only ranks answers
    sentence: str = ""  # the whole sentence or sentences that hold it
    sentence_start: int = NOWHERE  # in the passage
    question_cut_to: str | None = None  # the start of the question, if the model had no room for all of it

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


class Candidates(NamedTuple):
    """The spans of all questions, as parallel arrays, sorted by question."""

    question: np.ndarray
    start: np.ndarray  # in characters
    end: np.ndarray
    distance: np.ndarray  # d: the last token's place less the first's
    raw: np.ndarray  # s + e
    carried: np.ndarray  # what the gate adds to that, from the translations' answers

    def where(self, chosen: np.ndarray) -> "Candidates":
        return Candidates(*(values[chosen] for values in self))


def find_candidates(logits: Logits, settings: AnswerSettings) -> Candidates:
    """The best starts × the best ends of each window, pooled by question. Equal spans keep their best score."""
    windows = len(logits.window_question)
    step = max(_PAIRS_AT_ONCE // max(settings.n_best_size**2, 512), 1)
    gated = gated_spans(logits, settings)
    # The spans that the target alone likes best stay among them, as those decide whether the model abstains.
    rankings = [logits.spans] if gated is logits.spans else [logits.spans, gated]
    parts = [
        _window_spans(logits, ranking, gated, np.arange(first, min(first + step, windows)), settings)
        for first in range(0, windows, step)
        for ranking in rankings
    ]
    spans = Candidates(*map(np.concatenate, zip(*parts, strict=True)))
    place = spans.start.astype(np.int64) << 32 | spans.end
    order = np.lexsort((-spans.raw, place, spans.question))
    first = np.ones(len(order), dtype=bool)
    first[1:] = (np.diff(place[order]) != 0) | (np.diff(spans.question[order]) != 0)
    return spans.where(order[first])


def _window_spans(
    logits: Logits, ranking: np.ndarray, gated: np.ndarray, windows: np.ndarray, settings: AnswerSettings
) -> Candidates:
    """The best starts and ends are those by `ranking`, which like `gated` has the shape of `logits.spans`."""
    n_best, longest = settings.n_best_size, settings.max_answer_length
    first, lengths = logits.window_offsets[windows], np.diff(logits.window_offsets)[windows]
    if not lengths.any():
        return Candidates(*(np.zeros(0, dtype) for dtype in (np.int32, np.int32, np.int32, np.int64, float, float)))
    columns = np.arange(lengths.max())
    real = columns < lengths[:, None]
    rows = np.where(real, first[:, None] + columns, 0)
    real &= logits.char_ends[rows] > logits.char_starts[rows]  # a blank cannot start or end an answer
    start, end = (np.where(real, ranking[rows, side], -np.inf) for side in (0, 1))  # [windows, longest]
    keep = min(n_best, len(columns))
    starts, ends = (np.argpartition(-side, keep - 1, axis=1)[:, :keep] for side in (start, end))
    distance = ends[:, None, :] - starts[:, :, None]  # [windows, starts, ends]
    raw = np.take_along_axis(start, starts, 1)[:, :, None] + np.take_along_axis(end, ends, 1)[:, None, :]
    window, i, j = np.nonzero((distance >= 0) & (distance < longest) & np.isfinite(raw))
    left, right = starts[window, i], ends[window, j]

    # A question whose best ends all lie before its best starts still gets an answer: its best single token.
    question = logits.window_question[windows]
    bare = np.flatnonzero(~np.isin(question, question[window]) & real.any(axis=1))
    single = (start + end)[bare].argmax(axis=1)
    window, left, right = np.append(window, bare), np.append(left, single), np.append(right, single)

    firsts, lasts = rows[window, left], rows[window, right]
    own, with_translations = (spans[firsts, 0] + spans[lasts, 1] for spans in (logits.spans, gated))
    places = logits.char_starts[firsts], logits.char_ends[lasts]
    return Candidates(question[window], *places, right - left, own, with_translations - own)


def span_scores(candidates: Candidates, settings: AnswerSettings) -> np.ndarray:
    distance, scores = candidates.distance, candidates.raw + candidates.carried
    if settings.scoring in ("linear", "expected"):
        return scores - settings.ilf_mu * distance
    if settings.scoring == "ilf":
        question = candidates.question
        mean = np.bincount(question, distance)[question] / np.bincount(question)[question]
        ratio = np.divide(distance, mean, out=np.ones(len(mean)), where=mean > 0)
        return scores - settings.ilf_mu * distance * np.abs(ratio - 1)
    return scores


def by_expected_score(start: np.ndarray, end: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Orders spans by their expected EM + F1, if one of them is right, with the softmax of `scores` as its chance.

    F1 counts the characters that two spans share, so it serves every script.
    """
    chances = np.exp(scores - scores.max())
    shared = np.maximum(np.minimum(end, end[:, None]) - np.maximum(start, start[:, None]), 0)
    f1 = 2 * shared / np.maximum(end - start + (end - start)[:, None], 1)
    return np.argsort(-(chances + f1 @ chances), kind="stable")


class Decisions(NamedTuple):
    """What decides each question, apart from the choice among its spans."""

    null: np.ndarray  # the lowest null score over its windows
    null_lead: np.ndarray  # that, less the best raw span score; -inf if the model never abstains
    best: np.ndarray  # its best raw span score; -inf if it has no span
    kinds: np.ndarray  # [questions, 4]: the classifier's mean probabilities; all SPAN if there is none

    @classmethod
    def of(cls, logits: Logits, candidates: Candidates) -> "Decisions":
        count = len(logits.ids)
        null, best = np.full(count, np.inf), np.full(count, -np.inf)
        np.minimum.at(null, logits.window_question, logits.null)
        np.maximum.at(best, candidates.question, candidates.raw)
        # Each of k parts is trained to a k-th of the starts and of the ends. Together they stand against no answer.
        best += 2 * np.log(most_parts_in_a_window(logits))
        kinds = np.zeros((count, len(Kind)))
        if logits.kinds.size:
            odds = np.exp(logits.kinds - logits.kinds.max(axis=1, keepdims=True))
            np.add.at(kinds, logits.window_question, odds / odds.sum(axis=1, keepdims=True))
            kinds /= kinds.sum(axis=1, keepdims=True)
        return cls(null, null - best if logits.abstains else np.full(count, -np.inf), best, kinds)

    def abstaining(self) -> "Decisions":
        return self._replace(null_lead=self.null - self.best)

    def always_answering(self) -> "Decisions":
        return self._replace(null_lead=np.full(len(self.null), -np.inf))

    def leads(self) -> np.ndarray:
        """What the no-answer threshold is held against. A yes or a no is never given up."""
        return np.where(np.isin(self.kinds.argmax(axis=1), (Kind.YES, Kind.NO)), -np.inf, self.null_lead)

    def yes_or_no(self, question: int) -> str | None:
        kind = Kind(self.kinds[question].argmax())
        return kind.name if kind in (Kind.YES, Kind.NO) else None


class Decoded(NamedTuple):
    answers: list[list[Answer]]  # per question, its answer and then the runners-up
    decisions: Decisions
    # Per question, all of its answer: nothing, a yes, a no, one span or several. `confidence.py` fills this in.
    parts: Sequence[list[Answer]] = ()


def decode(logits: Logits, contexts: Sequence[str], settings: AnswerSettings, at_least: int | None = None) -> Decoded:
    """Keeps `n_best_size` spans for each question, or more if `at_least` asks for them.

    Their confidence is left to `confidence.py`.
    """
    candidates = find_candidates(logits, settings)
    decisions = Decisions.of(logits, candidates)
    keep = max(settings.n_best_size, at_least or 0)
    return Decoded(choose_answers(candidates, decisions, contexts, settings, keep), decisions)


def choose_answers(
    candidates: Candidates, decisions: Decisions, contexts: Sequence[str], settings: AnswerSettings, keep: int
) -> list[list[Answer]]:
    """For each question its best `keep` spans, with no answer, a yes or a no in their places among them."""
    scores = span_scores(candidates, settings)
    bounds = np.searchsorted(candidates.question, np.arange(len(contexts) + 1))
    answers = []
    for question, context in enumerate(contexts):
        first, last = bounds[question : question + 2]
        best = first + np.argsort(-scores[first:last], kind="stable")
        if settings.scoring == "expected" and len(best):
            few = best[: settings.n_best_size]
            best[: len(few)] = few[by_expected_score(candidates.start[few], candidates.end[few], scores[few])]
        best = best[:keep]
        ranked = list(zip(candidates.start[best].tolist(), candidates.end[best].tolist(), strict=True))
        values = scores[best].tolist()
        if not ranked:
            ranked, values = [(NOWHERE, NOWHERE)], [float(decisions.null[question])]
        elif decisions.null_lead[question] > -np.inf:
            # No answer is ranked by its lead over the best raw score, so it comes first just when it is chosen.
            margin = float(decisions.null_lead[question]) - settings.null_score_diff_threshold
            place = 0 if margin > 0 else sum(value >= values[0] + margin for value in values)
            ranked.insert(place, (NOWHERE, NOWHERE))
            values.insert(place, values[0] + margin)
        odds = np.exp(np.array(values) - max(values))
        found = [
            Answer(context[start:end], start, end, value, probability)
            for (start, end), value, probability in zip(ranked, values, (odds / odds.sum()).tolist(), strict=True)
        ]
        if word := decisions.yes_or_no(question):
            chance = float(decisions.kinds[question].max())
            rest = [Answer(a.text, a.start, a.end, a.score, a.probability * (1 - chance)) for a in found]
            found = [Answer(word, NOWHERE, NOWHERE, values[0], chance), *rest]
        answers.append(found)
    return answers
