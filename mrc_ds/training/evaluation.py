"""Scores a model in training on its validation and test sets."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from mrc_ds.data.windows import Window
from mrc_ds.modeling.inference import read_logits
from mrc_ds.runs.folder import RunFolder, append_row
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import judge
from mrc_ds.settings.groups import MetricSettings, Settings
from mrc_ds.system import ranks
from mrc_ds.system.errors import Failure
from mrc_ds.system.files import read_journal
from mrc_ds.training.engine import Engine, diverged_advice
from mrc_ds.training.sets import EvaluationSet, Sets
from mrc_ds.training.tracking import Tracker

log = logging.getLogger(__name__)


class Evaluator:
    def __init__(
        self, engine: Engine, sets: Sets, filler: Window, settings: Settings, run: RunFolder, tracker: Tracker
    ) -> None:
        self.engine, self.sets, self.filler = engine, sets, filler
        self.settings, self.run, self.tracker = settings, run, tracker
        self._scorers: dict[str, Scorer] = {}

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
        """Writes every set's predictions, and returns the metrics by set."""
        return self._score([*self.sets.validation, *self.sets.test], step, final=True)

    def _score(self, sets: Sequence[EvaluationSet], step: int, final: bool) -> dict[str, dict[str, Any]]:
        return {chosen.name: self._score_one(chosen, step, final) for chosen in sets}

    def _score_one(self, chosen: EvaluationSet, step: int, final: bool) -> dict[str, Any]:
        spec, examples = self.engine.model.spec, chosen.examples
        logits = read_logits(
            self.engine.model,
            chosen.windows,
            [example.id for example in examples],
            device=self.engine.device,
            batch_size=self.settings.per_device_eval_batch_size,
            filler=self.filler,
            run=self.engine.predict,
        )
        main = any(chosen is first for first in self.sets.validation[:1])

        def on_main() -> dict[str, Any]:
            assert logits is not None
            if chosen.name not in self._scorers:
                self._scorers[chosen.name] = Scorer.for_data(examples, self.settings.part(MetricSettings))
            results = judge(examples, logits, spec.answers, self._scorers[chosen.name])
            if metrics := results.metrics:
                if self.settings.tracks_best and chosen.name == self._deciding_set():
                    metrics["best_checkpoint_chosen_on_this_set"] = True
                log.info("Step %d, %s: EM %.2f, F1 %.2f.", step, chosen.name, metrics["exact_match"], metrics["f1"])
                self.tracker.log_scores(step, metrics, None if main else chosen.name)
            if final:
                results.save(self.run.path if main else self.run.further(chosen.name).path)
            if final and main:
                self.tracker.log_predictions(step, results, self._scorers[chosen.name])
            return metrics

        return ranks.on_main(on_main)
