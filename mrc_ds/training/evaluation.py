"""Scores a model in training on its validation and test sets, and at the end fits its gates and confidence."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from mrc_ds.data.examples import Example
from mrc_ds.data.windows.windower import Windower
from mrc_ds.modeling.inference import WindowList, Windows, read_logits
from mrc_ds.outputs.gate import fit_gates
from mrc_ds.runs.folder import RunFolder, append_row
from mrc_ds.runs.logits import Logits, weights_digest
from mrc_ds.runs.ownership import Guard
from mrc_ds.runs.spec import ModelSpec, read_config
from mrc_ds.scoring.calibration import MOST_QUESTIONS, Outcomes, fit, paired, with_wrong_passages
from mrc_ds.scoring.intervals import interval_between
from mrc_ds.scoring.metrics import Score, Scorer
from mrc_ds.scoring.overlap import overlap_mark
from mrc_ds.scoring.results import Results, judge, set_digest
from mrc_ds.settings.groups import MetricSettings, Settings
from mrc_ds.system import ranks
from mrc_ds.system.errors import Failure
from mrc_ds.system.files import read_journal
from mrc_ds.training.data import EvaluationSet, Sets
from mrc_ds.training.tracking import Tracker
from mrc_ds.training.zero.engine import Engine, diverged_advice
from mrc_ds.training.zero.live_weights import standing_in

log = logging.getLogger(__name__)

# Reading a window costs a third of training on one, so fitting the confidence adds about 3 % to a run's steps.
_WINDOWS_READ_PER_WINDOW_TRAINED = 0.1
_FEWEST_QUESTIONS = 100  # however short the run was, if the set has so many


def _without_translations(examples: Sequence[Example]) -> list[Example]:
    """Empty if they have none anyway."""
    has_any = any(example.translations for example in examples)
    return [replace(example, translations={}) for example in examples] if has_any else []


class Evaluator:
    def __init__(
        self, engine: Engine, sets: Sets, windower: Windower, settings: Settings, run: RunFolder, tracker: Tracker
    ) -> None:
        self.engine, self.sets, self.windower, self.filler = engine, sets, windower, windower.filler()
        self.settings, self.run, self.tracker = settings, run, tracker
        self._scorers: dict[str, Scorer] = {}
        self.spec = engine.model.spec  # `finish` adds what it fits
        self._digest: str | None = None  # of the saved model

    def validate(self, step: int) -> float:
        """Logs the scores of the validation sets, and returns the one that --metric_for_best_model names."""
        techniques = self.engine.objective.techniques
        others = {name: weight for own in techniques for name, weight in own.weights_to_validate().items()}
        with standing_in(self.engine.model, others):
            scores = self._score(self.sets.validation, step, final=False)
        row = {name: {key: metrics[key] for key in ("exact_match", "f1")} for name, metrics in scores.items()}
        ranks.on_main(lambda: append_row(self.run.evaluations, {"step": step, "sets": row}), may_take_long=False)
        return float(scores[self._deciding_set()][self.settings.deciding_score()[1]])

    def _deciding_set(self) -> str:
        return self.settings.deciding_score()[0] or self.sets.validation[0].name

    def validations_after(self, step: int) -> int:
        return ranks.on_main(lambda: sum(row["step"] > step for row in read_journal(self.run.evaluations)))

    def require_finite_logits(self) -> None:
        """The last steps may have ruined the weights with no gradient left to show it."""
        window, engine = self.sets.train.take([0]), self.engine
        with torch.no_grad():
            finite = engine.predict(engine.model.pack(window).to(engine.device)).logits.isfinite().all()
        if ranks.largest(int(not finite))[0]:
            raise Failure(f"The model's logits are not finite. {diverged_advice(self.settings.precision)}")

    def finish(self, step: int) -> dict[str, dict[str, Any]]:
        """Fits the saved model's gates and confidence, writes every set's predictions, and returns their metrics.

        All of it follows from the saved weights, so a run that is killed here does it again with the same result.
        """
        self._digest = ranks.on_main(lambda: weights_digest(self.run.model))
        scores = self._score([*self.sets.validation, *self.sets.test], step, final=True)
        if self.spec.calibration is None:
            log.info("The confidence is not fitted, as that needs labelled validation data with several passages.")
        return scores

    def _score(self, sets: Sequence[EvaluationSet], step: int, final: bool) -> dict[str, dict[str, Any]]:
        return {chosen.name: self._score_one(chosen, step, final) for chosen in sets}

    def _score_one(self, chosen: EvaluationSet, step: int, final: bool) -> dict[str, Any]:
        logits = self._read(chosen.windows, [example.id for example in chosen.examples])
        main = any(chosen is first for first in self.sets.validation[:1])
        alone = None
        if final and main:
            self._fit(chosen, logits, step)
            alone = self._read_again(lambda: _without_translations(chosen.examples))

        def on_main() -> dict[str, Any]:
            assert logits is not None
            spec, scorer = self.spec, self._scorer(chosen)
            marked = replace(logits, model=self._digest)
            cut = self.windower.cut_questions(chosen.examples)
            results = judge(chosen.examples, marked, spec.answers, scorer, spec.tuned_on, spec.calibration, cut)
            if metrics := results.metrics:
                metrics |= overlap_mark(chosen.examples, self.sets.trained_on)
                if self.settings.tracks_best and chosen.name == self._deciding_set():
                    metrics["best_checkpoint_chosen_on_this_set"] = True
                log.info("Step %d, %s: EM %.2f, F1 %.2f.", step, chosen.name, metrics["exact_match"], metrics["f1"])
                if alone:
                    metrics["without_translations"] = self._worth_of_translations(results, alone, scorer)
                self.tracker.log_scores(step, metrics, None if main else chosen.name)
            if final:
                self._save(results, None if main else chosen.name)
            if final and main:
                self.tracker.log_predictions(step, results, scorer)
            return metrics

        return ranks.on_main(on_main)

    def _worth_of_translations(self, results: Results, alone: Logits, scorer: Scorer) -> dict[str, Any]:
        """The scores from the logits of the same questions `alone`, and the interval of what the translations gave."""
        bare = judge(results.examples, alone, self.spec.answers, scorer, None, self.spec.calibration)
        log.info("Without its translations: EM %.2f, F1 %.2f.", *(bare.metrics[key] for key in Score._fields))
        interval = interval_between(results.examples, bare.predictions, results.predictions, scorer)
        return {**{key: bare.metrics[key] for key in Score._fields}, "gain_interval_95": interval}

    def _fit(self, chosen: EvaluationSet, logits: Logits | None, step: int) -> None:
        """`logits` serve the gates and the right passages, and the ranks read some questions again with wrong ones."""
        wrong: dict[int, Example] = {}

        def with_wrong() -> list[Example]:
            affordable = _WINDOWS_READ_PER_WINDOW_TRAINED * step * self.settings.batch_size
            questions = int(affordable * len(chosen.examples) / len(chosen.windows.tokens))
            wrong.update(with_wrong_passages(chosen.examples, min(max(questions, _FEWEST_QUESTIONS), MOST_QUESTIONS)))
            return list(wrong.values())

        wrong_logits = self._read_again(with_wrong)

        def fit_and_store() -> dict[str, Any]:
            assert logits is not None
            answers, scorer, fitted = self.spec.answers, self._scorer(chosen), dict[str, Any]()
            if gates := fit_gates(logits, chosen.examples, answers.xlrc_carry_floor):
                answers = replace(answers, gates=gates)
                fitted |= {"answers": answers, "tuned_on": set_digest(chosen.examples)}
                log.info("Fitted the gates for %s on %s.", ", ".join(gates), chosen.name)
            if wrong_logits:
                own = Outcomes.of(logits, chosen.examples, answers, scorer)
                others = Outcomes.of(wrong_logits, list(wrong.values()), answers, scorer)
                fitted["calibration"] = fit(*paired(own, others, list(wrong)))
                log.info("Fitted the confidence on %d questions of %s.", len(wrong), chosen.name)
            if fitted:
                saved = ModelSpec.read(self.run.model) or self.spec
                replace(saved, **fitted).write(self.run.model, read_config(self.run.model))
            return fitted

        self.spec = replace(self.spec, **ranks.on_main(fit_and_store))

    def _read_again(self, choose: Callable[[], list[Example]]) -> Logits | None:
        """As `_read`, for questions that rank 0 chooses. None on every rank if it chooses none."""

        def cut() -> tuple[WindowList, list[str]] | None:
            if not (examples := choose()):
                return None
            windows = self.windower.cut(examples, answer_translations=self.spec.answers.xlrc_carry)
            return WindowList(list(windows)), [example.id for example in examples]

        chosen = ranks.on_main(cut)
        return self._read(*chosen) if chosen else None

    def _read(self, windows: Windows, ids: list[str]) -> Logits | None:
        """All ranks share the work, and only rank 0 gets the result."""
        return read_logits(
            self.engine.model,
            windows,
            ids,
            device=self.engine.device,
            batch_size=self.settings.per_device_eval_batch_size,
            filler=self.filler,
            run=self.engine.predict,
        )

    def _scorer(self, chosen: EvaluationSet) -> Scorer:
        if chosen.name not in self._scorers:
            self._scorers[chosen.name] = Scorer.for_data(chosen.examples, self.settings.part(MetricSettings))
        return self._scorers[chosen.name]

    def _save(self, results: Results, name: str | None) -> None:
        """The list of skipped records stays, as it was written when the run began."""
        folder = self.run.further(name) if name else self.run
        files = [file for file in folder.result_files() if file != folder.skipped]
        with Guard(overwrite=self.settings.overwrite).replacing(*files) as new:
            results.save(new.parent)
