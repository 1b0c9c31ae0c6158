"""Puts a run together from its parts, trains it, and saves the model with its scores."""

import logging
import math
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from mrc_ds.data.order import TrainingOrder
from mrc_ds.data.reading import write_skipped
from mrc_ds.data.tokens import TextTokenizer, lower_cases
from mrc_ds.data.windows import Windower
from mrc_ds.encoders.choosing import encoder_class, packed_in_first_release
from mrc_ds.modeling.loading import ModelFolder, empty_encoder
from mrc_ds.modeling.saving import save_model, write_model_card
from mrc_ds.runs.folder import RunFolder
from mrc_ds.settings.groups import Settings, WindowSettings
from mrc_ds.system import memory, ranks
from mrc_ds.system.errors import Interrupted, UserError
from mrc_ds.system.files import remove_leftovers
from mrc_ds.system.hub import shared_model_folder
from mrc_ds.training import backend
from mrc_ds.training.assembly import Assembly
from mrc_ds.training.checkpoints import Checkpoint, Checkpoints, TrainingState
from mrc_ds.training.ds_config import Zero
from mrc_ds.training.evaluation import Evaluator
from mrc_ds.training.feeding import feed
from mrc_ds.training.loop import Loop
from mrc_ds.training.meter import Meter
from mrc_ds.training.planning import spec_for
from mrc_ds.training.sets import load_sets
from mrc_ds.training.tracking import ChainPlace, Tracker

log = logging.getLogger(__name__)


class Trainer:
    def __init__(self, settings: Settings, zero: Zero, run: RunFolder, state: TrainingState) -> None:
        """Loads the tokenizer and the data. `settings` must have been resolved."""
        self.zero, self.run, self.state = zero, run, state
        backend.check_precision(settings.precision or "fp32")
        folder = shared_model_folder(settings.model_name_or_path, settings.model_revision)
        self.start = ModelFolder.open(folder, settings.trust_remote_code)
        spec = spec_for(settings, self.start.spec)
        self.packed = self._runs_packed(settings.packed_encoder)
        empty_encoder(self.start, spec, packed=self.packed)  # refuses windows that are too long, early
        self.tokenizer = self.start.tokenizer(settings.do_lower_case)
        self.settings = settings = replace(settings, do_lower_case=lower_cases(self.tokenizer))
        if state.fingerprint.setdefault("do_lower_case", settings.do_lower_case) != settings.do_lower_case:
            raise UserError(f"The run in {run.path} was started with --do_lower_case {not settings.do_lower_case}.")
        windower = Windower(TextTokenizer.of(self.tokenizer), settings.part(WindowSettings))
        self.filler = windower.filler()
        self.sets = load_sets(settings, state.fingerprint, windower)
        if (settings.eval_steps or settings.load_best_model_at_end) and not self.sets.validation:
            raise UserError(f"{settings.dataset_name} has no validation split. Pass --validation_fraction.")
        self.spec = replace(spec, abstains=self.sets.abstains, yes_no=self.sets.yes_no)
        self.order = TrainingOrder(
            self.sets.train.tokens,
            batch_size=settings.batch_size,
            per_pass=settings.per_device_train_batch_size,
            ranks=ranks.size(),
            seed=settings.seed,
        )
        by_epochs = math.ceil(settings.num_train_epochs * self.order.steps_per_epoch)
        self.total_steps = by_epochs if settings.max_steps is None else settings.max_steps

    def _runs_packed(self, wanted: bool) -> bool:
        """A checkpoint loads only into the same parameters, so a run that began padded stays so."""
        config, stored = self.start.config, self.state.fingerprint
        resumes = bool(ranks.on_main(Checkpoints(self.run.checkpoints).steps))
        possible = encoder_class(config, wanted).packed and (not resumes or packed_in_first_release(config))
        return bool(stored.setdefault("runs_packed", possible))

    def train(self, checkpoint: Checkpoint | None, chain: ChainPlace | None) -> None:
        settings, run, state = self.settings, self.run, self.state
        checkpoints = Checkpoints(run.checkpoints)
        with ExitStack() as stack:
            model = self.start, self.spec, self.packed
            data = self.sets.train, self.filler, self.order
            engine, packing = Assembly(settings, self.zero, *model, *data, self.total_steps, state.step).start_engine()
            stack.enter_context(closing(engine))
            memory.release()
            if checkpoint:
                checkpoints.load(engine, checkpoint)
                log.info("Resuming after step %d of %d.", state.step, self.total_steps)
            ranks.on_main(self._write_start)
            tracker = Tracker(settings, state.wandb_id, chain)
            stack.push(lambda kind, *_: tracker.finish(failed=kind not in (None, Interrupted)))
            evaluator = Evaluator(engine, self.sets, self.filler, settings, run, tracker)
            meter = Meter(engine, run, tracker, self.total_steps, self.order.steps_per_epoch)
            loop = Loop(settings, state, engine, checkpoints, evaluator, meter)
            steps = feed(self.sets.train, self.order, range(state.step + 1, self.total_steps + 1), packing, settings)
            try:
                loop.run(steps)
                self._finish(loop, tracker)
            except Interrupted:
                loop.save()
                raise

    def _write_start(self) -> None:
        self.run.write_settings(self.settings)
        self.run.cut_logs(self.state.step, self.state.evaluated_step)
        remove_leftovers(self.run.path)
        write_skipped(self.run.skipped, self.sets.skipped)

    def _finish(self, loop: Loop, tracker: Tracker) -> None:
        settings, run, state, engine = self.settings, self.run, self.state, loop.engine
        restores = state.best_step is not None and state.best_step != state.step
        if settings.keep_checkpoints or restores:
            loop.save()  # before the engine's weights stop being those of this step
        if state.best_step is not None and restores and (best := loop.checkpoints.verified(state.best_step)):
            log.info("Keeping the model of step %d, which has the best F1.", state.best_step)
            loop.checkpoints.load(engine, best)
        weights = engine.weights()
        name = settings.model_name_or_path
        ranks.on_main(lambda: save_model(run.model, weights, self.spec, self.start, self.tokenizer, name))
        weights.clear()
        log.info("Saved the model in %s.", run.model)
        scores: dict[str, Any] = loop.evaluator.finish(state.step)
        ranks.on_main(lambda: write_model_card(run.model, self.spec, settings, scores))
        tracker.log_model(run.model)
