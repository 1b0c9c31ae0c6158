"""Searches the scoring, μ, the answer length and the no-answer threshold on saved logits."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.spec import ModelSpec, read_config
from mrc_ds.scoring.decoding import Decisions, find_candidates, span_scores
from mrc_ds.scoring.metrics import Score
from mrc_ds.scoring.results import StoredResults, best_threshold, set_digest
from mrc_ds.settings.groups import AnswerSettings
from mrc_ds.system.errors import UserError

MUS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)
LENGTHS = (15, 30, 64, 128)


def search(saved: StoredResults, lengths: tuple[int, ...] = LENGTHS) -> Iterator[tuple[AnswerSettings, Score]]:
    """The EM and F1 of every combination, at its best threshold if the model abstains. The saved one comes first."""
    examples, logits, base = saved.examples, saved.logits, saved.answers
    everyone = range(len(examples))

    @cache
    def score(question: int, text: str) -> Score:
        return saved.scorer.score(examples[question], text)

    abstaining = np.array([score(question, "") for question in everyone])
    scorings = [(base.scoring, base.ilf_mu), ("raw", base.ilf_mu), *((s, mu) for s in ("linear", "ilf") for mu in MUS)]
    for length in dict.fromkeys((base.max_answer_length, *lengths)):
        candidates = find_candidates(logits, base.n_best_size, length)
        decisions = Decisions.of(logits, candidates)
        verdicts = {question: verdict for question in everyone if (verdict := decisions.verdict(question))}
        leads = np.where(np.isin(everyone, list(verdicts)), -np.inf, decisions.null_lead)
        answered, firsts, counts = np.unique(candidates.question, return_index=True, return_counts=True)
        for scoring, mu in dict.fromkeys(scorings):
            settings = replace(base, scoring=scoring, ilf_mu=mu, max_answer_length=length)
            scores = span_scores(candidates, settings)
            tops = np.flatnonzero(scores == np.repeat(np.maximum.reduceat(scores, firsts), counts))
            best = candidates.where(tops[np.searchsorted(tops, firsts)])
            spans = zip(answered.tolist(), best.start.tolist(), best.end.tolist(), strict=True)
            texts = {question: examples[question].context[start:end] for question, start, end in spans} | verdicts
            answering = np.array([score(question, texts.get(question, "")) for question in range(len(examples))])
            if logits.abstains:
                found = best_threshold(leads, answering, abstaining)
                settings = replace(settings, null_score_diff_threshold=found["null_score_diff_threshold"])
                yield settings, Score(found["exact_match"], found["f1"])
            else:
                yield settings, Score(*100 * answering.mean(axis=0))


def tune_run(path: Path, on: str | None, model: Path | None, *, store: bool) -> dict[str, Any]:
    """Chooses by EM + F1 on one set, and scores the run's other sets with that choice."""
    run = RunFolder(path)
    model = model or run.model
    if store and not model.is_dir():
        raise UserError(f"{model} does not exist. Name the model with --model, or pass --dry_run.")
    folders = {name: folder for name, folder in run.result_folders().items() if folder.metrics.exists()}
    on = on or next(iter(run.result_folders()))
    if on not in folders:
        raise UserError(f"{path} has no scored set {on}. It has: {', '.join(folders) or 'none'}.")
    sets = {name: StoredResults.open(folder.path) for name, folder in folders.items()}
    chosen, _ = max(search(sets[on]), key=lambda trial: round(sum(trial[1]), 9))
    digest = set_digest(sets[on].examples)
    if store:
        spec = ModelSpec.read(model)
        if spec is None:
            raise UserError(f"{model} was not written by mrc-ds, so it has no place for settings. Pass --dry_run.")
        replace(spec, answers=chosen, tuned_on=digest).write(model, read_config(model))

    def figures(saved: StoredResults) -> dict[str, Any]:
        both = {"before": saved.metrics, "after": saved.judged(chosen).metrics}
        scores = {when: {key: metrics[key] for key in Score._fields} for when, metrics in both.items()}
        return scores | {"tuned_on_this_set": set_digest(saved.examples) == digest}

    scored = {name: figures(saved) for name, saved in sets.items()}
    return {"answers": asdict(chosen), "stored_in": str(model) if store else None, "sets": scored}
