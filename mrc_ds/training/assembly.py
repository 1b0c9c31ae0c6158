"""Builds the model, applies its fast paths, and puts it under DeepSpeed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mrc_ds.data.batches import Batch
from mrc_ds.data.buckets import pack_to_bucket
from mrc_ds.data.order import TrainingOrder
from mrc_ds.data.store import WindowStore
from mrc_ds.data.windows import Window, with_labelled_translations
from mrc_ds.encoders.choosing import encoder_class
from mrc_ds.modeling.loading import DTYPES, ModelFolder, build_model
from mrc_ds.modeling.model import Model
from mrc_ds.ops.attention import backend_for
from mrc_ds.ops.pooling import why_no_kernels
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import Settings
from mrc_ds.system import ranks
from mrc_ds.training import speedups
from mrc_ds.training.ds_config import Zero
from mrc_ds.training.engine import Engine, sharding
from mrc_ds.training.loop import seed_torch

log = logging.getLogger(__name__)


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

    def _pack(self, model: Model, windows: list[Window]) -> Batch:
        windows = with_labelled_translations(windows, self.settings.answer_windows_only)
        return model.pack(windows or [self.filler]).pinned(ranks.device())

    def start_engine(self) -> tuple[Engine, Callable[[list[Window]], Batch]]:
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
        self._log_paths(model)
        if settings.gradient_checkpointing:
            speedups.checkpoint_layers(model)
        if settings.torch_compile:
            speedups.compile_layers(model, zero)
        engine = Engine(model, zero, settings, steps=self.total_steps, passes=self.order.passes)
        replays = settings.cuda_graphs and speedups.can_replay(model, zero, settings, self.order.passes)
        if replays:
            speedups.replay_graphs(model)
            # These are not pinned: doing so from the prefetching thread would break a capture.
            return engine, partial(pack_to_bucket, per_pass=self.order.per_pass, max_length=settings.max_seq_length)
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
            how = "the PyTorch twin, as no fused kernel suits this device" if kernel == "twin" else f"fused ({kernel})"
            log.info("Encoder: packed, in %d parameter tensors. Attention: %s.", len(model.layout), how)
        else:
            why = "the run began so" if settings.packed_encoder else "--packed_encoder is false"
            log.info("Encoder: padded, as %s.", why if encoder_class(config).packed else "it has no packed form")
        if model.head_class.reads_segments:
            reason = why_no_kernels(device)
            log.info("Pooling: %s.", f"the PyTorch twin, as {reason}" if reason else "fused CUDA kernels")
