"""Chooses answers from the logits of all a model's outputs. It needs no encoder and no torch."""

from collections.abc import Sequence

from mrc_ds.outputs.answer import Decisions, Decoded
from mrc_ds.outputs.lookup import outputs_in
from mrc_ds.outputs.span import Candidates, choose_answers, find_candidates, span_decisions, within_blocks
from mrc_ds.runs.logits import Logits
from mrc_ds.settings.groups import AnswerSettings


def decide(logits: Logits, candidates: Candidates) -> Decisions:
    decisions = span_decisions(logits, candidates)
    for output in outputs_in(logits):
        decisions = output.decide(decisions, logits)
    return decisions


def decode(logits: Logits, contexts: Sequence[str], settings: AnswerSettings, at_least: int | None = None) -> Decoded:
    """Keeps `n_best_size` spans for each question, or more if `at_least` asks for them.

    Their confidence is left to `confidence.py`.
    """
    candidates = find_candidates(logits, settings)
    if settings.within_blocks:
        candidates = within_blocks(candidates, contexts)
    decisions = decide(logits, candidates)
    keep = max(settings.n_best_size, at_least or 0)
    return Decoded(choose_answers(candidates, decisions, contexts, settings, keep), decisions)
