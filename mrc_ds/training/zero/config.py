"""Completes a DeepSpeed JSON file from the settings, which own the batch size, learning rate and precision."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.settings.groups import TrainingSettings
from mrc_ds.system.cache import shipped
from mrc_ds.system.errors import UserError, suggest
from mrc_ds.system.text import read_text
from mrc_ds.system.values import json_object

log = logging.getLogger(__name__)

_OWNERS = {
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": None,
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.weight_decay": "weight_decay",
}
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


class Zero(NamedTuple):
    """A DeepSpeed configuration, short of its batch sizes, and what we need to know of it."""

    config: dict[str, Any]
    adam: dict[str, Any]  # betas and eps, if the file gives them

    @property
    def stage(self) -> int:
        return int(self.config["zero_optimization"]["stage"])

    @property
    def offloads(self) -> bool:
        return bool(self.config["zero_optimization"].get("offload_optimizer", {}).get("device", "none") != "none")

    def sized(self, passes: int, ranks: int) -> dict[str, Any]:
        """The sizes are nominal: they satisfy DeepSpeed's assertion, and the loss is scaled by the real count."""
        sizes = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": passes}
        return self.config | sizes | {"train_batch_size": passes * ranks}


def config_path(name: str) -> Path:
    """A file, or else a shipped configuration: `zero2`, `zero2.json` and `ds_configs/zero2.json` all find one."""
    path, known = Path(name), {file.stem: file for file in sorted(shipped("ds_configs").glob("*.json"))}
    if path.is_file():
        return path
    if str(path.parent) in (".", "ds_configs") and path.stem in known:
        return known[path.stem]
    raise UserError(f"--deepspeed {name} is neither a file nor one of {', '.join(known)}.{suggest(path.stem, known)}")


def load_zero(settings: TrainingSettings, *, begun: bool = False) -> Zero:
    """`settings.precision` must have been resolved. `begun` says that the run has trained already."""
    path = config_path(settings.deepspeed)
    config = _without_auto(json_object(read_text(path), str(path)))
    sections = ("fp16", "bf16", "optimizer", "scheduler", "zero_optimization")
    if not all(isinstance(config.get(name, {}), dict) for name in sections):
        raise UserError(f"{path}: each of {', '.join(sections)} must be a JSON object.")

    for key, owner in _OWNERS.items():
        value: Any = config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        own = settings.peak_rate if owner == "learning_rate" else owner and getattr(settings, owner)
        if value is not None and value != own:
            ours = f"--{owner} is {own}" if owner else "it follows from --batch_size"
            raise UserError(f'{path} sets {key} to {value}, but {ours}. Write "auto" there.')
    for precision in ("fp16", "bf16"):
        enabled = settings.precision == precision
        if config.setdefault(precision, {}).setdefault("enabled", enabled) != enabled:
            raise UserError(f'{path} sets {precision}.enabled, but --precision is {settings.precision}. Write "auto".')
    _check_schedule(config.pop("scheduler", {}), settings, path, begun)
    optimizer = config.pop("optimizer", {})
    if optimizer.get("type", "AdamW").lower() not in ("adam", "adamw"):
        raise UserError(f"{path} names the optimizer {optimizer['type']}, but mrc-ds trains with AdamW. Remove it.")

    config["gradient_clipping"] = settings.max_grad_norm
    config.setdefault("timers", {"throughput": {"enabled": False}})  # this timer waits for the GPU twice a step
    zero = config.setdefault("zero_optimization", {})
    if zero.setdefault("stage", 0) not in range(4):
        raise UserError(f"{path}: zero_optimization.stage must be 0, 1, 2 or 3, not {zero['stage']!r}.")
    if zero["stage"] == 0 and settings.precision != "fp32":
        # At stage 0 DeepSpeed divides fp16 gradients by a loss scale that it never applied, and it has no way to
        # read the fp32 weights of either half precision. Stage 1 computes the same step.
        zero["stage"] = 1
    return Zero(config, _adam(optimizer.get("params", {}), settings, path))


def _check_schedule(scheduler: dict[str, Any], settings: TrainingSettings, path: Path, begun: bool) -> None:
    if scheduler.get("params"):
        raise UserError(f"{path} sets a schedule. Remove it, and use --lr_scheduler_type and --warmup_ratio.")
    named, ours = scheduler.get("type"), settings.lr_scheduler_type
    if named is None or _SCHEDULES.get(named) == ours:
        return
    clash = f"{path} names the scheduler {named}, but --lr_scheduler_type is {ours}."
    if not begun:
        cure = f"Pass --lr_scheduler_type {_SCHEDULES[named]}, or remove it." if named in _SCHEDULES else "Remove it."
        raise UserError(f"{clash} {cure}")
    log.warning("%s The run began with %s, and goes on so.", clash, ours)  # the first release let this pass


def _adam(params: dict[str, Any], settings: TrainingSettings, path: Path) -> dict[str, Any]:
    """The betas and eps that the file or the settings give."""
    adam = {key: value for key, value in params.items() if key in ("betas", "eps")}
    theirs = [*adam.get("betas", (None, None)), adam.get("eps")]
    ours = {name: getattr(settings, name) for name in ("adam_beta1", "adam_beta2", "adam_epsilon")}
    for (name, own), value in zip(ours.items(), theirs, strict=False):
        if None not in (own, value) and own != value:
            raise UserError(f'{path} sets Adam\'s {name[5:]} to {value}, but --{name} is {own}. Write "auto" there.')
    *betas, eps = ours.values()
    if betas != [None, None] and "betas" not in adam:
        adam["betas"] = [usual if beta is None else beta for beta, usual in zip(betas, (0.9, 0.999), strict=True)]
    return adam if eps is None else adam | {"eps": eps}


def _without_auto(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(item) for key, item in value.items() if item != "auto"}
