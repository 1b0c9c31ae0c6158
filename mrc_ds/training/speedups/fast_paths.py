"""The fast paths of a training step: what stands in the way of each, and how it is applied to a plain model."""

import logging
from collections.abc import Collection, Sequence
from typing import Literal

import torch

from mrc_ds.data.buckets import Ladder
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.builder import DTYPES, persistent_buffers
from mrc_ds.modeling.fused import Fused
from mrc_ds.modeling.model import Model
from mrc_ds.ops import pooling, switches
from mrc_ds.ops.attention import backend_for
from mrc_ds.ops.switches import Switches
from mrc_ds.training.objective import Objective

log = logging.getLogger(__name__)

FastPath = Literal["attention", "kernels", "graphs", "compile"]
# In the order of a trial, which tries each on top of those that have passed. Compiling cannot be undone.
NAMES: dict[FastPath, str] = {
    "attention": "fused attention",
    "kernels": "pooling kernels",
    "graphs": "CUDA graphs",
    "compile": "compiled layers",
}
# These cost no time to set up, and check themselves on first use. So they are used where there has been no trial.
SELF_CHECKING: tuple[FastPath, ...] = ("attention", "kernels")


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def obstacles(objective: Objective, device: torch.device, *, sharded: bool, checkpointing: bool) -> dict[FastPath, str]:
    """Why a path cannot be taken, for those that cannot. `sharded` is true under ZeRO-3 and offload."""
    model = objective.model
    head, packed = model.head_class, model.encoder.packed
    pools = head.reads_segments or any(output.rows == "segment" for output in model.outputs)
    on_gpu = {"there is no GPU": not is_gpu(device)}
    in_place = {
        "ZeRO-3 and offload move the weights": sharded,
        "the encoder is not packed": not packed,
    }
    found: dict[FastPath, dict[str, bool]] = {
        "attention": {**on_gpu, "nothing calls it": not (packed or head.reads_segments or head.reads_translations)},
        "kernels": {**on_gpu, "the head reads no segments": not pools},
        "graphs": {
            **in_place,
            **on_gpu,
            "the head's shapes are not fixed": not head.has_fixed_shapes,
            **{f"a graph cannot replay {type(own).__name__}": not own.suits_a_graph() for own in objective.techniques},
            **{f"a graph cannot replay {type(own).__name__}": not own.can_be_replayed for own in model.outputs},
            "the model has buffers, which filler windows might change": bool(persistent_buffers(model)),
            "gradient checkpointing is on": checkpointing,
        },
        "compile": in_place,
    }
    reasons = {path: [reason for reason, holds in tests.items() if holds] for path, tests in found.items()}
    return {path: own[0] for path, own in reasons.items() if own}


def switches_for(paths: Collection[FastPath]) -> Switches:
    return Switches("fused" if "attention" in paths else "padded", "kernels" in paths)


def checkpoint_layers(model: Model) -> None:
    for module in model.modules():
        if isinstance(module, Fused):
            module.recompute = True
    model.encoder.checkpoint_layers()


def ladder_for(objective: Objective, sample: Sequence[Sequence[Window]], most_tokens: int) -> Ladder:
    """`most_tokens` is the most that any training window has, together with its translations."""
    windows, languages = objective.model.spec.windows, len(objective.model.spec.languages)
    longest = min(max(windows.max_seq_length, windows.max_source_length or 0), most_tokens)
    return Ladder.plan(sample, objective.pack, languages=languages, longest=longest, max_segments=windows.max_segments)


def log_operators(model: Model, device: torch.device, paths: Collection[FastPath]) -> None:
    """Says which attention and which pooling will run."""
    if model.encoder.packed:
        with switches.using(switches_for(paths)):
            kernel = backend_for(device, DTYPES[model.spec.precision], model.encoder.head_width)
        plain = {"twin": "the PyTorch twin, as no fused kernel suits this device", "padded": "padded"}
        how = plain.get(kernel, f"fused ({kernel})")
        log.info("Encoder: packed, in %d parameter tensors. Attention: %s.", len(model.layout), how)
    if model.head_class.reads_segments:
        wanted = "kernels" in paths or not is_gpu(device)
        reason = pooling.why_no_kernels(device) if wanted else "the kernels are not among the speed-ups"
        log.info("Pooling: %s.", f"the PyTorch twin, as {reason}" if reason else "fused CUDA kernels")
