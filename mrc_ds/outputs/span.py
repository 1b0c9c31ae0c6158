"""The span, which every model gives: each token's logits as the answer's start and as its end.

Its layer is the head's. The windower gives every window its labels, as heads read them too: the first and last token
of the first reference that it holds, or else [CLS]. Decoding works on all questions at once.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mrc_ds.data.examples import NOWHERE, Kind
from mrc_ds.outputs.answer import Answer, Decisions
from mrc_ds.outputs.gate import gated_spans
from mrc_ds.runs.logits import Logits
from mrc_ds.settings.groups import AnswerSettings

if TYPE_CHECKING:
    from torch import Tensor

    from mrc_ds.data.batches import Batch

_PAIRS_AT_ONCE = 1 << 21


def span_loss(logits: "Tensor", batch: "Batch") -> "Tensor":
    """[Tt, 2] to [B]. The parts of an answer have equal shares in the starts and the ends."""
    from mrc_ds.heads.contract import boundary_loss

    return boundary_loss(logits, batch.targets, batch.parts.token_shares if batch.parts else batch.span_labels)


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


def within_blocks(candidates: Candidates, contexts: Sequence[str]) -> Candidates:
    """Without the spans that cross a blank line."""
    places = zip(candidates.question.tolist(), candidates.start.tolist(), candidates.end.tolist(), strict=True)
    return candidates.where(np.array([contexts[q].find("\n\n", start, end) < 0 for q, start, end in places], bool))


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


def span_decisions(logits: Logits, candidates: Candidates) -> Decisions:
    """By the spans alone, before any other output has had its say."""
    count = len(logits.ids)
    null, best = np.full(count, np.inf), np.full(count, -np.inf)
    np.minimum.at(null, logits.window_question, logits.null)
    np.maximum.at(best, candidates.question, candidates.raw)
    return Decisions(
        null, null - best if logits.abstains else np.full(count, -np.inf), best, np.zeros((count, len(Kind)))
    )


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
