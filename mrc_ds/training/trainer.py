"""Puts a run together from its parts, trains it, and saves the model with its scores."""

import logging
import math
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from mrc_ds.data.examples import Kind
from mrc_ds.data.order import TrainingOrder
from mrc_ds.data.windows.tokens import TextTokenizer, lower_cases
from mrc_ds.data.windows.windower import Windower
from mrc_ds.modeling.builder import ModelFolder, empty_encoder
from mrc_ds.modeling.writer import save_model, write_model_card
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.ownership import writing_results
from mrc_ds.scoring.results import save_skipped
from mrc_ds.settings.groups import EncoderSettings, Settings, WindowSettings
from mrc_ds.system import memory, ranks, signals
from mrc_ds.system.errors import Interrupted, UserError
from mrc_ds.system.files import remove_leftovers
from mrc_ds.system.hub import shared_model_folder
from mrc_ds.training.assembly import Assembly
from mrc_ds.training.checkpoints.final_model import FinalModel
from mrc_ds.training.checkpoints.store import Checkpoint, Checkpoints, TrainingState
from mrc_ds.training.data import load_sets
from mrc_ds.training.evaluation import Evaluator
from mrc_ds.training.feeding import feed
from mrc_ds.training.loop import Loop
from mrc_ds.training.meter import Meter
from mrc_ds.training.plan import runs_packed, spec_for
from mrc_ds.training.tracking import ChainPlace, Tracker
from mrc_ds.training.zero import backend
from mrc_ds.training.zero.config import Zero

log = logging.getLogger(__name__)


class Trainer:
    def __init__(self, settings: Settings, zero: Zero, run: RunFolder, state: TrainingState, resumes: bool) -> None:
        """Loads the tokenizer and the data. `settings` must have been resolved."""
        self.zero, self.run, self.state = zero, run, state
        backend.check_precision(settings.precision or "fp32")
        self.start = ModelFolder.open(self._model_folder(settings), settings.trust_remote_code)
        spec = spec_for(settings, self.start.spec)
        self.packed = runs_packed(settings, self.start, state.fingerprint, resumes=resumes)
        empty_encoder(self.start, spec, packed=self.packed)  # refuses windows that are too long, early
        self.tokenizer = self.start.tokenizer(settings.do_lower_case)
        self.settings = settings = replace(settings, do_lower_case=lower_cases(self.tokenizer))
        if state.fingerprint.setdefault("do_lower_case", settings.do_lower_case) != settings.do_lower_case:
            raise UserError(f"The run in {run.path} was started with --do_lower_case {not settings.do_lower_case}.")
        self.windower = windower = Windower(TextTokenizer.of(self.tokenizer), settings.part(WindowSettings))
        self.filler = windower.filler()
        self.sets = load_sets(settings, state.fingerprint, windower)
        if settings.validates_in_training and not self.sets.validation:
            raise UserError(f"{settings.dataset_name} has no validation split. Pass --validation_fraction.")
        abstains = Kind.NONE in self.sets.kinds if settings.can_abstain is None else settings.can_abstain
        self.spec = replace(spec, abstains=abstains, yes_no=bool(self.sets.kinds & {Kind.YES, Kind.NO}))
        state.fingerprint["abstains"] = abstains  # so that a checkpoint can answer without the training data
        self.order = TrainingOrder(
            self.sets.train.tokens,
            batch_size=settings.batch_size,
            per_pass=settings.per_device_train_batch_size,
            ranks=ranks.size(),
            seed=settings.seed,
        )
        by_epochs = math.ceil(settings.num_train_epochs * self.order.steps_per_epoch)
        self.total_steps = by_epochs if settings.max_steps is None else settings.max_steps

    def _model_folder(self, settings: EncoderSettings) -> Path:
        """A Hub model's commit joins the fingerprint, and a resumed run keeps to it, wherever the branch has moved."""
        name, stored = settings.model_name_or_path, self.state.fingerprint
        folder = shared_model_folder(name, stored.get("model_commit", settings.model_revision))
        if not Path(name).is_dir():
            stored["model_commit"] = folder.name
        return folder

    def train(self, checkpoint: Checkpoint | None, trained: bool, chain: ChainPlace | None, job: ExitStack) -> None:
        """If it is `trained` already, only its scores are missing. Signals are deferred until `job` ends."""
        settings, run, state = self.settings, self.run, self.state
        checkpoints = Checkpoints(run.checkpoints, settings.trust_remote_code)
        final = FinalModel(run, state)
        if trained:
            ranks.on_main(lambda: final.restore(self._write_model))
        with ExitStack() as stack:
            start = ModelFolder.open(run.model, settings.trust_remote_code) if trained else self.start
            model, data = (start, self.spec, self.packed), (self.sets.train, self.filler, self.order)
            steps_done = self.total_steps if trained else state.step
            engine, packing = Assembly(settings, self.zero, *model, *data, self.total_steps, steps_done).start_engine()
            stack.enter_context(closing(engine))
            memory.release()
            if checkpoint:
                checkpoints.load(engine, checkpoint)
            if checkpoint or trained:
                log.info("Resuming after step %d of %d.", state.step, self.total_steps)
            ranks.on_main(self._write_start, may_take_long=False)
            tracker = Tracker(settings, state.wandb_id, chain)
            stack.push(lambda kind, *_: tracker.finish(failed=kind not in (None, Interrupted)))
            evaluator = Evaluator(engine, self.sets, self.windower, settings, run, tracker)
            meter = Meter(engine, run, tracker, self.total_steps, self.order.steps_per_epoch)
            loop = Loop(settings, state, engine, checkpoints, evaluator, meter)
            job.enter_context(signals.deferred())
            try:
                if not trained:
                    steps = range(state.step + 1, self.total_steps + 1)
                    loop.run(feed(self.sets.train, self.order, steps, packing, settings))
                    self._save_model(loop, final)
                scores = evaluator.finish(state.step)
            except Interrupted:
                if not trained:
                    loop.save()
                raise
            spec = replace(self.spec, calibration=evaluator.calibration)
            ranks.on_main(lambda: write_model_card(run.model, spec, settings, scores), may_take_long=False)
            tracker.log_model(run.model)

    def _write_start(self) -> None:
        self.run.write_settings(self.settings)
        self.run.cut_logs(self.state.step, self.state.evaluated_step)
        for folder in (self.run.path, self.run.model, self.run.checkpoints):
            remove_leftovers(folder)
        with writing_results(self.run.path, files=[self.run.skipped]) as new:
            save_skipped(self.sets.skipped, new, self.run)

    def _save_model(self, loop: Loop, final: FinalModel) -> None:
        settings, state, engine = self.settings, self.state, loop.engine
        best_step = state.best_step if settings.load_best_model_at_end and state.best_step != state.step else None
        if settings.keep_checkpoints or best_step is not None:
            loop.save()  # before the engine's weights stop being those of this step
        if best_step is not None and (best := loop.checkpoints.verified(best_step)):
            log.info("Keeping the model of step %d, which has the best %s.", best_step, settings.metric_for_best_model)
            loop.checkpoints.load(engine, best)
        loop.evaluator.require_finite_logits()
        weights = engine.weights()
        ranks.on_main(lambda: final.save(weights, self._write_model))
        log.info("Saved the model in %s.", self.run.model)

    def _write_model(self, weights: dict[str, Tensor]) -> None:
        save_model(self.run.model, weights, self.spec, self.start, self.tokenizer, self.settings.model_name_or_path)
