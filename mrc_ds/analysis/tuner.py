"""Fits the gates of carried answers, and searches the scoring, μ, the answer length and the no-answer threshold.

It then fits the confidence, and stores it all with the model.
"""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mrc_ds.analysis.confidence_fit import calibrate
from mrc_ds.analysis.provenance import wrote
from mrc_ds.analysis.search_tuner import fit_search
from mrc_ds.answering.reader import Reader
from mrc_ds.outputs.gate import fit_gates
from mrc_ds.outputs.parts import tagged_parts, whole_answer
from mrc_ds.outputs.span import choose_answers, find_candidates
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.logits import weights_digest
from mrc_ds.runs.spec import Calibration, ModelSpec, read_config
from mrc_ds.scoring.calibration import MOST_QUESTIONS, Outcomes, with_wrong_passages
from mrc_ds.scoring.decoder import decide
from mrc_ds.scoring.metrics import Score
from mrc_ds.scoring.results import (
    StoredResults,
    best_threshold,
    described,
    has_unanswerable,
    scored_places,
    set_digest,
)
from mrc_ds.settings.groups import WHOLE_GATE, AnswerSettings
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import is_leftover, require_writable
from mrc_ds.system.hub import model_folder
from mrc_ds.system.outputs import new_folder, require_empty

log = logging.getLogger(__name__)

MUS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)
LENGTHS = (15, 30, 64, 128)


def search(
    saved: StoredResults, lengths: tuple[int, ...] = LENGTHS, expected_mus: tuple[float, ...] = (0, *MUS)
) -> Iterator[tuple[AnswerSettings, Score]]:
    """The EM and F1 of every combination, at its best threshold if the model abstains. The saved one comes first."""
    examples, logits, base = saved.examples, saved.logits, saved.answers
    contexts, scored = [example.context for example in examples], scored_places(examples)
    tagged = tagged_parts(logits, contexts)

    @cache
    def tally(question: int, *texts: str) -> tuple[float, ...]:
        return saved.scorer.tally(examples[question], texts)

    def trials(common: AnswerSettings, scorings: Iterable[Any]) -> Iterator[tuple[AnswerSettings, Score]]:
        candidates = find_candidates(logits, common)
        decisions = decide(logits, candidates)
        for scoring, mu in dict.fromkeys(scorings):
            settings = replace(common, scoring=scoring, ilf_mu=mu)
            chosen = choose_answers(candidates, decisions.always_answering(), contexts, settings, keep=1)
            given = [whole_answer(answers[0], parts) for answers, parts in zip(chosen, tagged, strict=True)]
            answering = np.array([tally(question, *(part.text for part in given[question])) for question in scored])
            if logits.abstains:
                abstaining = np.array([tally(question) for question in scored])
                found = best_threshold(decisions.leads()[scored], answering, abstaining, saved.scorer)
                settings = replace(settings, null_score_diff_threshold=found["null_score_diff_threshold"])
                yield settings, Score(found["exact_match"], found["f1"])
            else:
                yield settings, Score(*saved.scorer.totals(answering.sum(axis=0), len(scored)))

    own = base.scoring, base.ilf_mu
    scorings = [own, ("raw", base.ilf_mu), *((scoring, mu) for scoring in ("linear", "ilf") for mu in MUS)]
    scorings += [("expected", mu) for mu in expected_mus]
    for length in dict.fromkeys((base.max_answer_length, *lengths)):
        yield from trials(replace(base, max_answer_length=length), scorings)


def best_of(trials: Iterable[tuple[AnswerSettings, Score]]) -> AnswerSettings:
    """By EM + F1. Among equals, the first."""
    return max(trials, key=lambda trial: round(sum(trial[1]), 9))[0]


def tune_run(
    path: Path,
    on: str | None,
    model: str | Path | None,
    *,
    store: bool,
    output: Path | None = None,
    calibration_questions: int = MOST_QUESTIONS,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Chooses by EM + F1 on one set, and scores the run's other sets with that choice.

    It is stored in `model`, or in a copy of it at `output`.
    """
    run = RunFolder(path)
    name = str(model or run.model)
    if calibration_questions < 0:
        raise UserError(f"--calibration_questions must be at least 0, not {calibration_questions}.")
    if store:
        _check_place(name, output)
    folders = {key: folder for key, folder in run.result_folders().items() if folder.metrics.exists()}
    on = on or next(iter(folders or run.result_folders()))
    if on not in folders:
        raise UserError(f"{path} has no scored set {on}. It has: {', '.join(folders) or 'none'}.")
    if "search" in (metrics := folders[on].read_metrics()):
        source = model_folder(name, revision) if model else None
        if (store or source) and not (source and weights_digest(source) == metrics["model"]):
            raise UserError(
                f"Name the model that gave the answers in {folders[on].path} with --model, at its revision."
            )
        fit, found = fit_search(folders[on].path)
        if store and source:
            _store(name, source, output, {"search": fit}, trust_remote_code)
        return found | {"stored_in": str(output or name) if store else None}
    sets = {key: StoredResults.open(folder.path) for key, folder in folders.items()}
    source = model_folder(name, revision) if model or run.model.is_dir() else None
    no_model = UserError(f"{path} holds no model. Name the one that wrote its logits with --model.")
    if store and not source:  # a dry run can do without
        raise no_model

    @cache
    def reader() -> Reader:
        if not source:
            raise no_model
        carries = sets[on].logits.carried is not None
        return Reader.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code, xlrc_carry=carries)

    if source:
        read_config(source)
        needs_check = model or sets[on].logits.model  # a run of an earlier release vouches for its own model
        if needs_check and not wrote(sets[on], weights_digest(source), reader):
            raise UserError(
                f"{name} did not write the logits in {folders[on].path}. "
                "Name the model that did, at the same revision, or run `mrc-ds predict` with this one first."
            )
    for key in [key for key, saved in sets.items() if saved.logits.model != sets[on].logits.model]:
        log.warning("The set %s is left out, as its logits are not known to be those of the same model.", key)
        del sets[key]
    abstains = sets[on].logits.abstains or has_unanswerable(sets[on].examples)
    # Scored again, as an earlier release may have counted otherwise.
    before = {key: saved.judged().metrics for key, saved in sets.items()}
    sets = {key: saved._replace(logits=replace(saved.logits, abstains=abstains)) for key, saved in sets.items()}
    chosen, digest = best_of(search(_with_fitted_gates(sets[on]))), set_digest(sets[on].examples)
    calibration, confidence = sets[on].calibration, None
    if calibration_questions and (fitted := _fit(reader, sets[on], chosen, calibration_questions)):
        calibration, confidence = fitted
    if store and source:
        changes = {"answers": chosen, "abstains": abstains, "tuned_on": digest, "foreign": False}
        changes |= {"calibration": calibration} if confidence else {}
        _store(name, source, output, changes, trust_remote_code)

    def figures(name: str, saved: StoredResults) -> dict[str, Any]:
        both = {"before": before[name], "after": saved._replace(calibration=calibration).judged(chosen).metrics}
        scores = {when: {key: metrics[key] for key in Score._fields} for when, metrics in both.items()}
        seen = {key: value for key, value in saved.metrics.items() if key == "seen_in_training"}
        return scores | seen | {"tuned_on_this_set": set_digest(saved.examples) == digest}

    return described(chosen, abstains) | {
        "confidence": confidence,
        "stored_in": str(output or name) if store else None,
        "sets": {key: figures(key, saved) for key, saved in sets.items()},
    }


def _with_fitted_gates(saved: StoredResults) -> StoredResults:
    """A language that this set lacks keeps the gate that it had."""
    answers, carried = saved.answers, saved.logits.carried
    if not (carried and answers.xlrc_carry):
        return saved
    if "" in carried.languages:
        log.warning(
            "These logits do not name their languages, so no gate is fitted. Run `mrc-ds predict` again for that."
        )
    gates = fit_gates(saved.logits, saved.examples, answers.xlrc_carry_floor)
    if not gates:
        return saved
    return saved._replace(answers=replace(answers, gates=answers.gates | gates, xlrc_carry_weight=WHOLE_GATE))


def _fit(
    opened: Callable[[], Reader], saved: StoredResults, chosen: AnswerSettings, most: int
) -> tuple[Calibration, dict[str, Any]] | None:
    """The saved logits serve the right passages, and the model reads the wrong ones. None if that cannot be done."""
    wrong = with_wrong_passages(saved.examples, most)
    try:
        if not wrong:
            raise UserError("No question has a wrong passage to go with it. Tune on a set with more passages.")
        reader = opened()
    except UserError as error:
        log.warning("The confidence stays as it was. %s", error)
        return None
    logits = reader.logits(list(wrong.values()))
    assert logits is not None
    own = Outcomes.of(saved.logits, saved.examples, chosen, saved.scorer)
    others = Outcomes.of(logits, list(wrong.values()), chosen, saved.scorer)
    return calibrate(own, others, list(wrong), reader.spec.calibration)


def _check_place(model: str, output: Path | None) -> None:
    if output:
        require_empty(output)
    elif not Path(model).is_dir():
        raise UserError(f"{model} does not exist. Name a folder with --model, or pass --output_dir or --dry_run.")
    elif ModelSpec.read(Path(model)) is None:
        raise UserError(f"{model} was not written by mrc-ds, so it has no place for settings. Pass --output_dir.")
    else:
        require_writable(Path(model, "config.json"))


def _store(model: str, source: Path, output: Path | None, changes: dict[str, Any], trust_remote_code: bool) -> None:
    """`source` is the folder of `model`."""
    spec = ModelSpec.read(source)
    if spec and not output:
        replace(spec, **changes).write(source, read_config(source))
    elif spec and output:
        files = [file for file in source.iterdir() if file.is_file() and not is_leftover(file)]
        with new_folder(output) as aside:
            aside.mkdir()
            for file in files:
                shutil.copyfile(file, aside / file.name)
            replace(spec, **changes).write(aside, read_config(source))
    elif output:  # a transformers model becomes one of ours
        from mrc_ds.modeling.builder import ModelFolder
        from mrc_ds.modeling.writer import named_weights, save_model

        reader = Reader.from_pretrained(source, device="cpu", trust_remote_code=trust_remote_code)
        folder = ModelFolder.open(source, trust_remote_code)
        spec = replace(reader.spec, **changes)
        with new_folder(output) as aside:
            save_model(aside, named_weights(reader.model), spec, folder, folder.tokenizer(), model)
