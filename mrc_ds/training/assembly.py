"""Builds the model, applies its fast paths, and puts it under DeepSpeed."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mrc_ds.data.buckets import Ladder
from mrc_ds.data.order import TrainingOrder
from mrc_ds.data.windows.store import WindowStore
from mrc_ds.data.windows.windower import Window, with_labelled_translations
from mrc_ds.encoders.choosing import encoder_class
from mrc_ds.modeling.builder import DTYPES, ModelFolder, build_model
from mrc_ds.modeling.model import Model
from mrc_ds.ops import switches
from mrc_ds.ops.attention import backend_for
from mrc_ds.ops.pooling import why_no_kernels
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import Settings
from mrc_ds.system import ranks
from mrc_ds.training.feeding import Pass, passes_of
from mrc_ds.training.loop import seed_torch
from mrc_ds.training.speedups import fast_paths, verdicts
from mrc_ds.training.speedups.fast_paths import FastPath
from mrc_ds.training.speedups.trial import Trial
from mrc_ds.training.zero.config import Zero
from mrc_ds.training.zero.engine import Engine, sharding

log = logging.getLogger(__name__)

SAMPLED_PASSES = 64
_NO_SHAPE = ("_name_or_path", "architectures", "dtype", "transformers_version", "format_version", "mrc_ds")


@dataclass(frozen=True)
class Assembly:
    settings: Settings
    zero: Zero
    start: ModelFolder
    spec: ModelSpec
    packed: bool
    windows: WindowStore
    filler: Window
    order: TrainingOrder
    total_steps: int
    steps_done: int  # before this job, if it resumes the run

    def _with_translations(self, windows: list[Window]) -> list[Window]:
        return with_labelled_translations(windows, self.settings.answer_windows_only)

    def _pack(self, model: Model, windows: list[Window]) -> Pass:
        return model.pack(self._with_translations(windows) or [self.filler]).pinned(ranks.device())

    def _pack_to_buckets(self, ladder: Ladder, windows: list[Window]) -> Pass:
        pieces = ladder.pieces(self._with_translations(windows))
        return [piece._replace(batch=piece.batch.pinned(ranks.device())) for piece in pieces]

    def _sample(self) -> list[list[Window]]:
        """The run's first passes on rank 0, so the same on every rank and after a restart."""
        steps = range(1, math.ceil(SAMPLED_PASSES / self.order.passes) + 1)
        passes = (own for step in steps for own in passes_of(self.windows, self.order, step, 0, self.settings))
        return [self._with_translations(windows) for windows in passes]

    def _trial(self, paths: tuple[FastPath, ...], passed: tuple[FastPath, ...]) -> Trial:
        return Trial(
            model_folder=self.start.path,
            trust_remote_code=self.start.trust_remote_code,
            spec=self.spec,
            packed=self.packed,
            dropout=self.settings.dropout,
            checkpointing=self.settings.gradient_checkpointing,
            sharded=self.zero.stage == 3 or self.zero.offloads,
            ranks_sharing_state=ranks.size() if self.zero.stage else 1,
            device=ranks.device(),
            sample=self._sample(),
            most_tokens=int(self.windows.tokens.max()),
            paths=paths,
            passed=passed,
        )

    def _job(self) -> verdicts.Job:
        settings, spec = self.settings, self.spec
        shape = {
            "encoder": {key: str(value) for key, value in self.start.config.to_dict().items() if key not in _NO_SHAPE},
            "head": [str(spec.head.values()), len(spec.languages), spec.answers.xlrc_carry, spec.yes_no],
            "windows": [spec.windows.values(), self.order.per_pass, round(4 * math.log2(self.windows.tokens.mean()))],
            "step": [spec.precision, self.packed, settings.dropout, settings.gradient_checkpointing],
            "zero": [self.zero.stage, self.zero.offloads, ranks.size()],
        }
        passes = (self.total_steps - self.steps_done) * self.order.passes
        record = RunFolder(Path(settings.output_dir)).speedups
        return verdicts.Job(shape, settings.head, passes, self.steps_done > 0, record, self._trial)

    def start_engine(self) -> tuple[Engine, Callable[[list[Window]], Pass]]:
        """The engine, and what packs the windows of one pass for it."""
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
        if settings.gradient_checkpointing:
            fast_paths.checkpoint_layers(model)
        # Before the engine takes the card's memory, which a trial needs.
        obstacles = fast_paths.obstacles(model, zero, ranks.device(), settings.gradient_checkpointing)
        paths = verdicts.choose(settings, obstacles, self._job())
        with switches.using(fast_paths.switches_for(paths)):
            self._log_paths(model)
        engine = Engine(model, zero, settings, steps=self.total_steps, passes=self.order.passes, paths=paths)
        if "graphs" in paths and self.steps_done < self.total_steps:
            ladder = fast_paths.ladder_for(model, self._sample(), int(self.windows.tokens.max()))
            if engine.capture(ladder):
                return engine, partial(self._pack_to_buckets, ladder)
        return engine, partial(self._pack, model)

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
            plain = {"twin": "the PyTorch twin, as no fused kernel suits this device", "padded": "padded"}
            how = plain.get(kernel, f"fused ({kernel})")
            log.info("Encoder: packed, in %d parameter tensors. Attention: %s.", len(model.layout), how)
        else:
            why = "the run began so" if settings.packed_encoder else "--packed_encoder is false"
            log.info("Encoder: padded, as %s.", why if encoder_class(config).packed else "it has no packed form")
        if model.head_class.reads_segments:
            wanted = switches.current().kernels or not fast_paths.is_gpu(device)
            reason = why_no_kernels(device) if wanted else "the kernels are not among the speed-ups"
            log.info("Pooling: %s.", f"the PyTorch twin, as {reason}" if reason else "fused CUDA kernels")
