"""Puts a run together from its parts, trains it, and saves the model with its scores."""

import logging
import math
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from mrc_ds.data.batches import Batch
from mrc_ds.data.buckets import pack_to_bucket
from mrc_ds.data.order import TrainingOrder
from mrc_ds.data.reading import write_skipped
from mrc_ds.data.tokens import TextTokenizer, lower_cases
from mrc_ds.data.windows import Window, Windower, with_labelled_translations
from mrc_ds.encoders.choosing import encoder_class, packed_in_first_release
from mrc_ds.modeling.loading import DTYPES, ModelFolder, build_model, empty_encoder
from mrc_ds.modeling.model import Model
from mrc_ds.modeling.saving import save_model, write_model_card
from mrc_ds.ops.attention import backend_for
from mrc_ds.ops.pooling import why_no_kernels
from mrc_ds.runs.folder import RunFolder
from mrc_ds.settings.groups import Settings, WindowSettings
from mrc_ds.system import memory, ranks
from mrc_ds.system.errors import Interrupted, UserError
from mrc_ds.system.files import remove_leftovers
from mrc_ds.system.hub import shared_model_folder
from mrc_ds.training import backend, speedups
from mrc_ds.training.checkpoints import Checkpoint, Checkpoints, TrainingState
from mrc_ds.training.ds_config import Zero
from mrc_ds.training.engine import Engine, sharding
from mrc_ds.training.evaluation import Evaluator
from mrc_ds.training.feeding import feed
from mrc_ds.training.loop import Loop, seed_torch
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
            engine, replays = self._engine()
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
            # These are not pinned: doing so from the prefetching thread would break a capture.
            fixed_shapes = partial(pack_to_bucket, per_pass=self.order.per_pass, max_length=settings.max_seq_length)
            remaining = range(state.step + 1, self.total_steps + 1)
            steps = feed(
                self.sets.train,
                self.order,
                remaining,
                fixed_shapes if replays else partial(self._pack, engine.model),
                settings,
            )
            try:
                loop.run(steps)
                self._finish(loop, tracker)
            except Interrupted:
                loop.save()
                raise

    def _pack(self, model: Model, windows: list[Window]) -> Batch:
        windows = with_labelled_translations(windows, self.settings.answer_windows_only)
        return model.pack(windows or [self.filler]).pinned(ranks.device())

    def _engine(self) -> tuple[Engine, bool]:
        """The engine, and whether it replays CUDA graphs."""
        settings, zero = self.settings, self.zero
        seed_torch(settings.seed)  # every rank draws the same new weights
        model, transfer = build_model(
            self.start,
            self.spec,
            fused=True,
            packed=self.packed,
            dropout=settings.dropout,
            place=sharding(zero, settings.precision or "fp32"),
        )
        log.info("From %s, %s.", settings.model_name_or_path, transfer)
        self._log_paths(model)
        if settings.gradient_checkpointing:
            speedups.checkpoint_layers(model)
        if settings.torch_compile:
            speedups.compile_layers(model, zero)
        engine = Engine(model, zero, settings, steps=self.total_steps, passes=self.order.passes)
        replays = settings.cuda_graphs and speedups.can_replay(model, zero, settings, self.order.passes)
        if replays:
            speedups.replay_graphs(model)
        return engine, replays

    def _log_paths(self, model: Model) -> None:
        settings, device, config = self.settings, ranks.device(), self.start.config
        log.info(
            "%d × %s, %s, ZeRO-%d%s; %d steps of %d windows, each in %d passes of at most %d a rank.",
            *(ranks.size(), device.type, settings.precision, self.zero.stage, " with offload" * self.zero.offloads),
            *(self.total_steps, settings.batch_size, self.order.passes, self.order.per_pass),
        )
        if self.packed:
            width = config.hidden_size // config.num_attention_heads
            kernel = backend_for(device, DTYPES[settings.precision or "fp32"], width)
            how = "the PyTorch twin, as no fused kernel suits this device" if kernel == "twin" else f"fused ({kernel})"
            log.info("Encoder: packed, in %d parameter tensors. Attention: %s.", len(model.layout), how)
        else:
            why = "the run began so" if settings.packed_encoder else "--packed_encoder is false"
            log.info("Encoder: padded, as %s.", why if encoder_class(config).packed else "it has no packed form")
        if model.head_class.reads_segments:
            reason = why_no_kernels(device)
            log.info("Pooling: %s.", f"the PyTorch twin, as {reason}" if reason else "fused CUDA kernels")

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
