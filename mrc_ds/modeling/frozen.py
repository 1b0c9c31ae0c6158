"""The pretrained weights that a run keeps frozen. Its checkpoints leave them out, as the starting model has them.

So that model must not change while the run lasts, and a digest in the run's fingerprint holds it to that.
"""

import mmap
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from mrc_ds.modeling.builder import ModelFolder, pretrained_weights
from mrc_ds.modeling.model import Model
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import writing_to


def freeze_encoder(model: Model) -> None:
    model.encoder.requires_grad_(False)


def frozen_base(model: Model) -> set[str]:
    """The names of the parameters that hold such weights."""
    frozen = (name for name, parameter in model.named_parameters() if not parameter.requires_grad)
    return {
        name for name in frozen if name.startswith("encoder.") and model.layout[name][0].name not in model.added_weights
    }


def require_same_base(start: ModelFolder, model: Model, fingerprint: dict[str, Any]) -> dict[str, str]:
    """Returns what the fingerprint must hold from now on, which is nothing if no such weight is frozen."""
    return _read(start, model, fingerprint, lambda name, weight: None)


def frozen_weights(start: ModelFolder, model: Model, fingerprint: dict[str, Any], scratch: Path) -> dict[str, Tensor]:
    """In fp32, from the values that are stored, not from those that the run has rounded to its precision.

    Seven billion of them take 28 GB, so they lie in a nameless file in `scratch`, which is paged in and out.
    """
    places: dict[str, tuple[int, torch.Size]] = {}
    with writing_to(scratch), tempfile.TemporaryFile(dir=scratch) as file:

        def keep(name: str, weight: Tensor) -> None:
            places[name] = file.tell(), weight.shape
            file.write(weight.float().numpy().data)

        if not _read(start, model, fingerprint, keep):
            return {}
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)
    return {
        name: torch.frombuffer(mapped, dtype=torch.float32, count=shape.numel(), offset=offset).view(shape)
        for name, (offset, shape) in places.items()
    }


def _read(
    start: ModelFolder, model: Model, fingerprint: dict[str, Any], take: Callable[[str, Tensor], None]
) -> dict[str, str]:
    names = sorted(slot.name for parameter in frozen_base(model) for slot in model.layout[parameter])
    if not names:
        return {}
    stored, digest = pretrained_weights(start, model.encoder, names), xxhash.xxh3_64()
    for name in names:
        weight = stored[name].contiguous()
        digest.update(weight.flatten().view(torch.uint8).numpy().data)
        take(name, weight)
    if fingerprint.get("frozen_weights", digest.hexdigest()) != digest.hexdigest():
        raise UserError(
            f"The weights in {start.path} have changed since the run began. It keeps them frozen, so its checkpoints "
            "have no copy, and what it has learnt fits only the earlier ones. Put those back, or start a new run."
        )
    return {"frozen_weights": digest.hexdigest()}
