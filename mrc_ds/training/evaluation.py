"""Scores a model in training on its validation and test sets, and at the end fits its confidence."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from mrc_ds.data.windows.windower import Window, Windower
from mrc_ds.modeling.inference import WindowList, Windows, read_logits
from mrc_ds.runs.folder import RunFolder, append_row
from mrc_ds.runs.logits import Logits, weights_digest
from mrc_ds.runs.ownership import writing_results
from mrc_ds.runs.spec import Calibration, ModelSpec, read_config
from mrc_ds.scoring.calibration import MOST_QUESTIONS, Outcomes, fit, paired, with_wrong_passages
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import Results, judge
from mrc_ds.settings.groups import MetricSettings, Settings
from mrc_ds.system import ranks
from mrc_ds.system.errors import Failure
from mrc_ds.system.files import read_journal
from mrc_ds.system.outputs import Guard
from mrc_ds.training.data import EvaluationSet, Sets
from mrc_ds.training.tracking import Tracker
from mrc_ds.training.zero.engine import Engine, diverged_advice

log = logging.getLogger(__name__)

# Reading a window costs a third of training on one, so fitting the confidence adds about 3 % to a run's steps.
_WINDOWS_READ_PER_WINDOW_TRAINED = 0.1
_FEWEST_QUESTIONS = 100  # however short the run was, if the set has so many


class Evaluator:
    def __init__(
        self, engine: Engine, sets: Sets, windower: Windower, settings: Settings, run: RunFolder, tracker: Tracker
    ) -> None:
        self.engine, self.sets, self.windower, self.filler = engine, sets, windower, windower.filler()
        self.settings, self.run, self.tracker = settings, run, tracker
        self._scorers: dict[str, Scorer] = {}
        # Both are known once the model is saved.
        self.calibration: Calibration | None = None
        self._digest: str | None = None

    def validate(self, step: int) -> float:
        """Logs the scores of the validation sets, and returns the one that --metric_for_best_model names."""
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
        """Gives the saved model its confidence, writes every set's predictions, and returns the metrics by set.

        All of it follows from the saved weights, so a run that is killed here does it again with the same result.
        """
        self._digest = ranks.on_main(lambda: weights_digest(self.run.model))
        scores = self._score([*self.sets.validation, *self.sets.test], step, final=True)
        if self.calibration is None:
            log.info("The confidence is not fitted, as that needs labelled validation data with several passages.")
        return scores

    def _score(self, sets: Sequence[EvaluationSet], step: int, final: bool) -> dict[str, dict[str, Any]]:
        return {chosen.name: self._score_one(chosen, step, final) for chosen in sets}

    def _score_one(self, chosen: EvaluationSet, step: int, final: bool) -> dict[str, Any]:
        logits = self._read(chosen.windows, [example.id for example in chosen.examples])
        main = any(chosen is first for first in self.sets.validation[:1])
        if final and main:
            self.calibration = self._calibrate(chosen, logits, step)

        def on_main() -> dict[str, Any]:
            assert logits is not None
            answers, scorer = self.engine.model.spec.answers, self._scorer(chosen)
            results = judge(
                chosen.examples, replace(logits, model=self._digest), answers, scorer, None, self.calibration
            )
            if metrics := results.metrics:
                if self.settings.tracks_best and chosen.name == self._deciding_set():
                    metrics["best_checkpoint_chosen_on_this_set"] = True
                log.info("Step %d, %s: EM %.2f, F1 %.2f.", step, chosen.name, metrics["exact_match"], metrics["f1"])
                self.tracker.log_scores(step, metrics, None if main else chosen.name)
            if final:
                self._save(results, None if main else chosen.name)
            if final and main:
                self.tracker.log_predictions(step, results, scorer)
            return metrics

        return ranks.on_main(on_main)

    def _calibrate(self, chosen: EvaluationSet, logits: Logits | None, step: int) -> Calibration | None:
        """`logits` serve the right passages, and the ranks read some of the questions again with wrong ones."""
        spec, wrong = self.engine.model.spec, {}

        def cut() -> tuple[list[Window], list[str]]:
            affordable = _WINDOWS_READ_PER_WINDOW_TRAINED * step * self.settings.batch_size
            questions = int(affordable * len(chosen.examples) / len(chosen.windows.tokens))
            wrong.update(with_wrong_passages(chosen.examples, min(max(questions, _FEWEST_QUESTIONS), MOST_QUESTIONS)))
            if not wrong:
                return [], []
            windows = self.windower.cut(list(wrong.values()), answer_translations=spec.answers.xlrc_carry)
            return list(windows), [example.id for example in wrong.values()]

        windows, ids = ranks.on_main(cut)
        if not ids:
            return None
        wrong_logits = self._read(WindowList(windows), ids)

        def store() -> Calibration:
            assert logits is not None
            assert wrong_logits is not None
            own = Outcomes.of(logits, chosen.examples, spec.answers, self._scorer(chosen))
            others = Outcomes.of(wrong_logits, list(wrong.values()), spec.answers, self._scorer(chosen))
            calibration = fit(*paired(own, others, list(wrong)))
            saved = ModelSpec.read(self.run.model) or spec
            replace(saved, calibration=calibration).write(self.run.model, read_config(self.run.model))
            log.info("Fitted the confidence on %d questions of %s.", len(ids), chosen.name)
            return calibration

        return ranks.on_main(store)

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
        with writing_results(folder.path, Guard([], self.settings.overwrite), files=files) as new:
            results.save(new.path)
