"""Searches the scoring, μ, the answer length, the no-answer threshold and the weight of carried answers."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.spec import ModelSpec, read_config
from mrc_ds.scoring.decoding import Decisions, choose_answers, find_candidates
from mrc_ds.scoring.metrics import Score
from mrc_ds.scoring.results import StoredResults, best_threshold, set_digest
from mrc_ds.settings.groups import AnswerSettings
from mrc_ds.system.errors import UserError

MUS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)
LENGTHS = (15, 30, 64, 128)
CARRY_WEIGHTS = (0, 2, 4, 8, 16, 32, 64)


def search(saved: StoredResults, lengths: tuple[int, ...] = LENGTHS) -> Iterator[tuple[AnswerSettings, Score]]:
    """The EM and F1 of every combination, at its best threshold if the model abstains. The saved one comes first.

    The weight of carried answers is searched before the rest, which then keep the best one.
    """
    examples, logits, base = saved.examples, saved.logits, saved.answers
    contexts = [example.context for example in examples]

    @cache
    def score(question: int, text: str) -> Score:
        return saved.scorer.score(examples[question], text)

    def trials(common: AnswerSettings, scorings: Iterable[Any]) -> Iterator[tuple[AnswerSettings, Score]]:
        candidates = find_candidates(logits, common)
        decisions = Decisions.of(logits, candidates)
        for scoring, mu in dict.fromkeys(scorings):
            settings = replace(common, scoring=scoring, ilf_mu=mu)
            chosen = choose_answers(candidates, decisions.always_answering(), contexts, settings, keep=1)
            answering = np.array([score(question, answers[0].text) for question, answers in enumerate(chosen)])
            if logits.abstains:
                abstaining = np.array([score(question, "") for question in range(len(examples))])
                found = best_threshold(decisions.leads(), answering, abstaining)
                settings = replace(settings, null_score_diff_threshold=found["null_score_diff_threshold"])
                yield settings, Score(found["exact_match"], found["f1"])
            else:
                yield settings, Score(*100 * answering.mean(axis=0))

    own = base.scoring, base.ilf_mu
    if logits.votes and base.xlrc_carry:
        weights = dict.fromkeys((base.xlrc_carry_weight, *CARRY_WEIGHTS))
        weighed = [trial for weight in weights for trial in trials(replace(base, xlrc_carry_weight=weight), [own])]
        yield from weighed
        base = best_of(weighed)
    scorings = [own, ("raw", base.ilf_mu), *((scoring, mu) for scoring in ("linear", "ilf") for mu in MUS)]
    for length in dict.fromkeys((base.max_answer_length, *lengths)):
        yield from trials(replace(base, max_answer_length=length), scorings)


def best_of(trials: Iterable[tuple[AnswerSettings, Score]]) -> AnswerSettings:
    """By EM + F1. Among equals, the first."""
    return max(trials, key=lambda trial: round(sum(trial[1]), 9))[0]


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
    chosen = best_of(search(sets[on]))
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
