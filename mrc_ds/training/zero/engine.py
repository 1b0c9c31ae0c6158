"""A reader under DeepSpeed: one optimizer step at a time, with the same result on any number of ranks."""

import copy
import logging
import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mrc_ds.data.batches import Batch
from mrc_ds.data.buckets import Ladder
from mrc_ds.modeling.builder import DTYPES
from mrc_ds.modeling.frozen import frozen_base
from mrc_ds.modeling.fused import ALIGNMENT, Fused
from mrc_ds.modeling.model import Model, ModelOutput
from mrc_ds.modeling.writer import named_weights
from mrc_ds.ops import switches
from mrc_ds.ops.attention import without_cudnn_attention
from mrc_ds.settings.groups import TrainingSettings
from mrc_ds.system import memory, ranks
from mrc_ds.system.devices import other_precisions
from mrc_ds.system.errors import Failure, UserError, first_line
from mrc_ds.training.objective import Losses, Objective
from mrc_ds.training.speedups.compiler import Compiling
from mrc_ds.training.speedups.fast_paths import SELF_CHECKING, FastPath, switches_for
from mrc_ds.training.speedups.graphs import Pass, Replays
from mrc_ds.training.zero import backend
from mrc_ds.training.zero.config import Zero
from mrc_ds.training.zero.live_weights import read_weights

log = logging.getLogger(__name__)


def diverged_advice(precision: str | None) -> str:
    wider = " or ".join(other_precisions(ranks.device(), precision or "fp32"))
    return f"Lower --learning_rate{f', or use --precision {wider},' * bool(wider)} in a new --output_dir."


def sharding(zero: Zero, precision: str) -> Callable[[nn.Module], object]:
    """What to do with each module as it loads, so that the host never holds the whole model in fp32.

    It takes the run's precision at once, and ZeRO-3 keeps only this rank's share of it.
    """

    def shard(module: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(DTYPES[precision])
        if zero.stage < 3:
            return
        backend.deepspeed().zero.Init(module=module, config_dict_or_path=zero.sized(1, ranks.size()))
        if isinstance(module, Fused):
            module.sharded = True

    return shard


def parameter_groups(model: Model, settings: TrainingSettings) -> list[dict[str, Any]]:
    """As few groups as the settings allow. ZeRO lays each out end to end, so parameters of odd size go last."""
    groups: dict[tuple[float, float], list[tuple[bool, nn.Parameter]]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        rate = None if name.startswith("encoder.") else settings.head_learning_rate
        decay = settings.weight_decay if len(model.layout[name][0].shape) > 1 else 0.0
        odd = getattr(parameter, "ds_numel", parameter.numel()) % ALIGNMENT != 0
        groups.setdefault((settings.peak_rate if rate is None else rate, decay), []).append((odd, parameter))
    return [
        {
            "params": [parameter for _, parameter in sorted(members, key=lambda m: m[0])],
            "lr": rate,
            "weight_decay": decay,
        }
        for (rate, decay), members in groups.items()
    ]


def _with_an_input_to_wait_for(leaf: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """ZeRO-3 takes a leaf's gradients, and frees its weights, once the gradients of its inputs are ready.

    If no input needs one, as above frozen embeddings, that is before the leaf's backward pass has even begun.
    """
    rows, *rest = inputs
    trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in leaf.parameters())
    return (rows.detach().requires_grad_(), *rest) if trains and not rows.requires_grad else inputs


class _StandIn(nn.Module):
    """Stands for the model under DeepSpeed, which must see a whole pass as one call of its module.

    It has the model's parts by the same names, so a checkpoint is the same whatever work a pass does.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        for name, part in model.named_children():
            self.add_module(name, part)
        self._set_training = model.train  # as an attribute, the model itself would become a part

    def train(self, mode: bool = True) -> "_StandIn":
        self._set_training(mode)
        self.training = mode
        return self

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Engine:
    def __init__(
        self,
        objective: Objective,
        zero: Zero,
        settings: TrainingSettings,
        *,
        steps: int,
        passes: int,
        paths: Collection[FastPath] = SELF_CHECKING,
    ) -> None:
        model = objective.model
        self.objective, self.model, self.zero, self.device = objective, model, zero, ranks.device()
        self._switches, self._compiling = switches_for(paths), Compiling("compile" in paths)
        self._replays: Replays | None = None
        if "compile" in paths:
            model.encoder.compile_layers()
        # DeepSpeed can leave all frozen parameters out of a checkpoint or none, and only the base's can be read again.
        base = frozen_base(model)
        self._base = {parameter for name, parameter in model.named_parameters() if name in base}
        self._leaves_out_base = bool(base) and all(p.requires_grad or p in self._base for p in model.parameters())
        self.skipped_steps = 0
        self.step_applied = True
        self._grad_norm: Any = None
        deepspeed = backend.deepspeed()
        if zero.stage == 3 and any(isinstance(module, Fused) for module in model.modules()):
            for leaf in deepspeed.utils.set_z3_leaf_modules(model, [Fused]):
                leaf.register_forward_pre_hook(_with_an_input_to_wait_for)
        if zero.stage < 3:
            model.to(self.device, DTYPES[settings.precision or "fp32"])
        for module in model.modules():  # DeepSpeed moves nothing of a model that is already sharded
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))

        groups = parameter_groups(model, settings)
        self._decays = [group["weight_decay"] for group in groups]
        with redirect_stdout(sys.stderr):
            if zero.offloads:
                optimizer = backend.cpu_adam()(groups, **zero.adam)
            else:  # an optimizer named in DeepSpeed's JSON would have to be compiled
                optimizer = torch.optim.AdamW(groups, fused=True, **zero.adam)
            warmup = (
                math.ceil(settings.warmup_ratio * steps) if settings.warmup_steps is None else settings.warmup_steps
            )
            from transformers import get_scheduler  # late, as it loads peft and torch's compiler, which sets variables

            self._schedule = get_scheduler(settings.lr_scheduler_type, optimizer, warmup, steps)
            try:
                self._engine, *_ = deepspeed.initialize(
                    model=_StandIn(model),
                    optimizer=optimizer,
                    config=zero.sized(passes * objective.passes_per_batch, ranks.size()),
                )
            except ValueError as error:
                raise UserError(f"DeepSpeed refuses {settings.deepspeed}: {' '.join(str(error).split())}") from None

    def capture(self, ladder: Ladder) -> bool:
        """Captures the graphs. False if that fails on any rank: steps must then be given plain batches."""
        self._engine.train()
        fault = None
        try:
            with (
                switches.using(self._switches),
                without_cudnn_attention(self.device),
                self._compiling.forward(partial(Replays, self.objective, ladder)) as replays,
            ):
                self._replays = replays
        except RuntimeError as error:  # such as too little memory beside DeepSpeed's, which a trial can only estimate
            fault = first_line(error)
        if faults := list(filter(None, ranks.gather(fault))):
            log.warning("CUDA graphs are off, as they could not be captured: %s", faults[0])
            self._replays = None
        return not faults

    def step(self, batches: Sequence[Pass], windows: int) -> Losses:
        """Trains on this rank's passes of a global batch. Returns this rank's part of each mean loss."""
        engine, totals = self._engine, Losses()
        if not self.model.training:
            engine.train()
        # DeepSpeed averages the gradients over the ranks, and we want their sum over the global count.
        repeats = self.objective.passes_per_batch
        share, passes = ranks.size() / windows / repeats, len(batches) * repeats
        for number, work in enumerate(self._works(batches, share), 1):
            engine.set_gradient_accumulation_boundary(number == passes)
            # These cover the backward pass too, as it may recompute the forward one.
            with (
                switches.using(self._switches),
                without_cudnn_attention(self.device),
                self._compiling.forward(partial(engine, work)) as losses,
            ):
                engine.backward(losses["loss"] * share, scale_wrt_gas=False)
            totals = {name: loss.detach() + totals[name] if totals else loss.detach() for name, loss in losses.items()}
            if number < passes:
                engine.step()  # between boundaries this only counts the pass
        self.step_applied = self._update()
        self._compiling.agree()
        if self.step_applied:
            self._set_schedule(self._schedule.last_epoch + 1)
        else:
            self.skipped_steps += 1
        return {name: total / (windows * repeats) for name, total in totals.items()}

    def _works(self, batches: Sequence[Pass], share: float) -> Iterator[Callable[[], Losses]]:
        for batch in batches:
            if isinstance(batch, Batch):
                yield from (partial(self.objective.losses, own) for own in self.objective.passes(batch.to(self.device)))
            else:
                assert self._replays is not None
                yield partial(self._replays.losses, batch, share * self.loss_scale)

    def _update(self) -> bool:
        """Applies the gradients, unless they are not finite."""
        engine = self._engine
        if self.zero.stage == 0:  # DeepSpeed neither checks nor reports the norm here
            self._grad_norm = nn.utils.get_total_norm([p.grad for p in self.model.parameters() if p.grad is not None])
            if not self._grad_norm.isfinite():
                engine.zero_grad()
                return False
        try:
            engine.step()
        except Exception as error:  # DeepSpeed raises a bare Exception for this
            if "already at minimum" not in str(error):
                raise
            raise Failure(
                f"The fp16 loss scale is at its floor, and the gradients still overflow. {diverged_advice('fp16')}"
            ) from None
        if self.zero.stage:
            self._grad_norm = engine.get_global_grad_norm()
        return bool(engine.was_step_applied())

    def _set_schedule(self, applied_steps: int) -> None:
        """The rate is a function of the steps applied. Setting it anew also undoes what a checkpoint brings."""
        schedule = self._schedule
        schedule.last_epoch = applied_steps
        plans = zip(
            self._engine.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, self._decays, strict=True
        )
        for group, peak, factor, decay in plans:
            group["lr"], group["weight_decay"] = peak * factor(applied_steps), decay

    @property
    def learning_rate(self) -> float:
        """The encoder's, for the next step."""
        return float(self._engine.optimizer.param_groups[0]["lr"])

    @property
    def grad_norm(self) -> float | None:
        """Of the last step, before clipping. Reading it waits for the GPU."""
        return float(self._grad_norm) if self.step_applied and self._grad_norm is not None else None

    @property
    def loss_scale(self) -> float:
        return float(getattr(self._engine.optimizer, "loss_scale", 1.0))

    def predict(self, batch: Batch, with_middle: bool = False) -> ModelOutput:
        if self.model.training:
            self._engine.eval()
        # Evaluation would compile the layers once more, which it is too short to repay.
        with switches.using(self._switches), self._compiling.bypassed():
            output: ModelOutput = self._engine(partial(self.model, batch, with_middle))
        return output

    def weights(self, as_read: bool = False) -> dict[str, Tensor]:
        """See `techniques.contract.Weights`. The copies in fp32 are the optimizer's."""
        if as_read:
            return read_weights(self.model)

        def whole(parameter: nn.Parameter) -> Tensor | None:
            utils = backend.deepspeed().utils
            if parameter in self._base:
                return None
            if self.zero.stage and parameter.requires_grad:
                value: Tensor = utils.safe_get_full_fp32_param(parameter)
            else:
                with backend.deepspeed().zero.GatheredParameters(parameter):
                    value = parameter.detach().clone()
            return value if ranks.is_main() else None

        return named_weights(self.model, whole)

    def save(self, folder: Path, tag: str) -> None:
        self._engine.save_checkpoint(
            str(folder), tag, save_latest=False, exclude_frozen_parameters=self._leaves_out_base
        )

    def load(self, folder: Path, tag: str, *, universal: bool, applied_steps: int, skipped_steps: int) -> None:
        self._engine._config.load_universal_checkpoint = universal  # it is known only once a checkpoint is chosen
        try:
            with redirect_stdout(sys.stderr):
                found, _ = self._engine.load_checkpoint(str(folder), tag, load_module_strict=not self._leaves_out_base)
        except (KeyError, AssertionError) as error:
            raise Failure(f"DeepSpeed cannot load {folder / tag}: {first_line(error)}") from error
        if found is None:  # DeepSpeed only warns
            raise Failure(f"DeepSpeed found no checkpoint in {folder / tag}.")
        for state in self._engine.optimizer.state.values() if universal else ():
            # ZeRO-3 gives all groups one step counter, which each would then advance.
            state["step"] = copy.deepcopy(state["step"])
        self.skipped_steps = skipped_steps
        self._set_schedule(applied_steps)

    def close(self) -> None:
        """Frees the memory, for the next stage of a chain."""
        self._engine.destroy()
        vars(self).clear()
        memory.release()
