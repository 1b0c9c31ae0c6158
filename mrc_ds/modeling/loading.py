"""Builds a reader from a pretrained encoder or an earlier reader, keeping every weight that fits."""

import copy
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoConfig, AutoModel

from mrc_ds.data.tokens import tokenizer_of
from mrc_ds.encoders.bert import PackedEncoder, why_not_packed
from mrc_ds.encoders.padded import PaddedEncoder
from mrc_ds.modeling.fusing import Slot
from mrc_ds.modeling.model import Model
from mrc_ds.modeling.weights import StoredWeights
from mrc_ds.runs.spec import ModelSpec, read_config
from mrc_ds.system.errors import UserError, first_line

log = logging.getLogger(__name__)

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_HEAD_PARTS = re.compile(r"spe|verdict|head\.xlrc\.blocks\.[^.]+|head\.esp\.[^.]+|head\.[^.]+")


@dataclass(frozen=True)
class ModelFolder:
    """A model folder to start from."""

    folder: Path
    config: Any  # the encoder's, from transformers
    spec: ModelSpec | None  # if mrc-ds wrote it
    trust_remote_code: bool

    @classmethod
    def open(cls, folder: Path, trust_remote_code: bool = False) -> "ModelFolder":
        spec = ModelSpec.read(folder)
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except (OSError, ValueError, KeyError) as error:
            if "auto_map" in read_config(folder) and not trust_remote_code:
                raise UserError(
                    f"{folder} needs its own Python code. To let it run, pass --trust_remote_code."
                ) from None
            raise UserError(f"{folder / 'config.json'} cannot be loaded: {first_line(error)}") from None
        if getattr(config, "is_encoder_decoder", False):
            raise UserError(f"{folder} holds an encoder-decoder ({config.model_type}). A reader needs an encoder.")
        return cls(folder, config, spec, trust_remote_code)

    def tokenizer(self, do_lower_case: bool | None = None) -> Any:
        return tokenizer_of(self.folder, self.trust_remote_code, do_lower_case)

    def weights(self, encoder: nn.Module) -> StoredWeights:
        owner = encoder.model if isinstance(encoder, PaddedEncoder) else MODEL_MAPPING[type(self.config)]
        return StoredWeights(self.folder, owner.base_model_prefix, safetensors_only=self.spec is not None)


@dataclass
class Transfer:
    """The parts of the head that came from the earlier model, are new, or were left behind."""

    kept: set[str] = field(default_factory=set)
    added: set[str] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        parts = {"kept": ["encoder", *_parts(self.kept)], "added": _parts(self.added), "dropped": _parts(self.dropped)}
        return "; ".join(f"{fate}: {', '.join(names) or 'nothing'}" for fate, names in parts.items())


def _parts(names: set[str]) -> list[str]:
    return sorted({match[0].removeprefix("head.") for name in names if (match := _HEAD_PARTS.match(name))})


@contextmanager
def _without_storage() -> Iterator[None]:
    """New parameters take no memory. Buffers, such as position ids, are built as usual."""

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def empty_encoder(
    origin: ModelFolder, spec: ModelSpec, *, packed: bool = True, dropout: float | None = None
) -> tuple[PackedEncoder | PaddedEncoder, Any]:
    """The encoder without its weights, checked against the windows, and the configuration that it runs with."""
    config = copy.deepcopy(origin.config)
    for name, value in config.to_dict().items():
        if dropout is not None and "dropout" in name and isinstance(value, int | float):
            setattr(config, name, dropout)
    with _without_storage():
        packs = packed and not why_not_packed(config)
        encoder = PackedEncoder(config) if packs else PaddedEncoder(config, origin.trust_remote_code)
    for name in ("max_seq_length", "max_source_length"):
        length = getattr(spec.windows, name)
        if encoder.max_length and length and length > encoder.max_length:
            raise UserError(f"--{name} is {length}, but this encoder reads at most {encoder.max_length} tokens.")
    return encoder, config


def build_model(
    origin: ModelFolder,
    spec: ModelSpec,
    *,
    fused: bool = False,
    packed: bool = True,
    dropout: float | None = None,
    place: Callable[[nn.Module], object] = lambda module: None,
) -> tuple[Model, Transfer]:
    """`place` is called on each module as soon as it has its weights, so ZeRO-3 can shard it before the next."""
    encoder, config = empty_encoder(origin, spec, packed=packed, dropout=dropout)
    stored = origin.weights(encoder)
    model = Model(encoder, config, spec, fused)
    needed = [slot.name for name, slots in model.layout.items() if name.startswith("encoder.") for slot in slots]
    weights: Mapping[str, Tensor] = stored
    if not all(name in stored for name in needed):
        weights = _converted(origin, stored)

    transfer = Transfer()
    for name, buffer in persistent_buffers(model).items():
        if name in weights and weights[name].shape == buffer.shape:
            buffer.copy_(weights[name])
            transfer.kept.add(name)
    for path, module in reversed(list(model.named_modules())):  # children before their parents
        own = {attribute: f"{path}.{attribute}" for attribute, _ in module.named_parameters(recurse=False)}
        for attribute, name in own.items():
            if name in model.layout:
                _fill(module, attribute, model.layout[name], weights, transfer, origin)
        if own:
            place(module)
    transfer.dropped = set(weights) - transfer.kept
    return model, transfer


def persistent_buffers(model: Model) -> dict[str, Tensor]:
    """What is stored besides the parameters, such as the running means of a user's head."""
    return {
        model.stored_names(f"{path}.{name}")[0]: buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def _fill(
    module: nn.Module,
    attribute: str,
    slots: list[Slot],
    weights: Mapping[str, Tensor],
    transfer: Transfer,
    origin: ModelFolder,
) -> None:
    parameter = getattr(module, attribute)
    pretrained = parameter.is_meta
    if pretrained:
        parameter = nn.Parameter(torch.zeros(parameter.shape), parameter.requires_grad)
        setattr(module, attribute, parameter)
    for slot in slots:
        target, source = slot.of(parameter.data), weights.get(slot.name)
        if source is not None and slot.name == "spe.weight":  # --max_segments may have changed
            target, source = target[: len(source)], source[: len(target)]
        if source is not None and source.shape == target.shape:
            target.copy_(source)
            transfer.kept.add(slot.name)
        elif pretrained:
            raise UserError(f"{origin.folder} has no weight {slot.name} of the shape {list(slot.shape)}.")
        else:
            transfer.added.add(slot.name)
            if slot.name == "head.xlrc.span.weight" and "head.span.weight" in weights:
                target.zero_()  # widening a trained span layer must not change its predictions


def _converted(origin: ModelFolder, stored: StoredWeights) -> dict[str, Tensor]:
    """Some types store their weights under other names, which only transformers can convert. This loads them whole."""
    try:
        model, report = AutoModel.from_pretrained(
            origin.folder, trust_remote_code=origin.trust_remote_code, dtype=torch.float32, output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"The weights in {origin.folder} cannot be loaded: {first_line(error)}") from None
    found = {name: tensor for name, tensor in model.state_dict().items() if name not in report["missing_keys"]}
    return found | {name: stored[name] for name in stored if _HEAD_PARTS.match(name)}
