"""Builds a model from a pretrained encoder or an earlier model, keeping every weight that fits."""

import copy
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import MODEL_FOR_QUESTION_ANSWERING_MAPPING, AutoConfig, AutoModel, AutoModelForQuestionAnswering

from mrc_ds.data.windows.tokens import give_decoder_template, give_passage_first_template, load_tokenizer, tokenizer_of
from mrc_ds.encoders.answer_layers import renames_for
from mrc_ds.encoders.choosing import encoder_class
from mrc_ds.encoders.contract import Encoder
from mrc_ds.encoders.conventions import T5_TYPES, is_transformers_reader, note_conventions, noted, why_unusable
from mrc_ds.encoders.decoders import is_causal, is_decoder, make_reader, reads_end_token
from mrc_ds.encoders.direction import why_only_causal
from mrc_ds.encoders.layers import evenly_spaced, keep_layers_or_refuse, renumbered
from mrc_ds.heads.contract import Head
from mrc_ds.modeling.fused import Slot
from mrc_ds.modeling.model import Model
from mrc_ds.modeling.weights import Renamed, StoredWeights
from mrc_ds.runs.spec import ModelSpec, read_config
from mrc_ds.settings.groups import AnswerSettings, EncoderSettings, WindowSettings
from mrc_ds.settings.head import HeadSettings
from mrc_ds.system.errors import UserError, first_line

log = logging.getLogger(__name__)

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class ModelFolder:
    """A pretrained encoder, or a trained model, on the disk."""

    path: Path
    config: Any  # the encoder's, from transformers
    spec: ModelSpec | None  # if mrc-ds wrote it
    trust_remote_code: bool
    # After `to_train` with --keep_layers: the numbers of the stored layers that remain, and how many are stored.
    kept_layers: tuple[int, ...] = ()
    stored_layers: int = 0

    @classmethod
    def open(cls, folder: Path, trust_remote_code: bool = False, *, with_conventions: bool = True) -> "ModelFolder":
        spec = ModelSpec.read(folder)
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except (OSError, ValueError, KeyError) as error:
            if "auto_map" in read_config(folder) and not trust_remote_code:
                raise UserError(
                    f"{folder} needs its own Python code. To let it run, pass --trust_remote_code."
                ) from None
            raise UserError(f"{folder / 'config.json'} cannot be loaded: {first_line(error)}") from None
        if reason := why_unusable(config):
            raise UserError(f"{folder} holds a {config.model_type} model, which cannot be a reader here: {reason}.")
        if spec is None and with_conventions:
            note_conventions(config, lambda: load_tokenizer(folder, trust_remote_code))
        return cls(folder, config, spec, trust_remote_code)

    @property
    def is_transformers_reader(self) -> bool:
        return is_transformers_reader(self.config)

    @property
    def may_overflow_fp16(self) -> bool:
        """A model that was made in bf16 may, and so may any decoder or T5, however it is stored."""
        made_in_bf16 = self.config.dtype == torch.bfloat16 or (self.spec and self.spec.precision == "bf16")
        return bool(made_in_bf16 or is_decoder(self.config) or self.config.model_type in T5_TYPES)

    def to_train(self, settings: EncoderSettings) -> "ModelFolder":
        """With the configuration that a run gives the model. The folder's own stays as it is."""
        config, is_new = copy.deepcopy(self.config), not (self.spec or self.is_transformers_reader)
        self._set_direction(config, settings.decoder_attention or ("bidirectional" if is_new else None))
        if settings.keep_layers is None or settings.keep_layers == config.num_hidden_layers:
            return replace(self, config=config)
        kept = evenly_spaced(config, settings.keep_layers, settings.keep_layers_within)
        keep_layers_or_refuse(config, kept)
        return replace(self, config=config, kept_layers=kept, stored_layers=self.config.num_hidden_layers)

    def _set_direction(self, config: Any, attention: str | None) -> None:
        """With None, a decoder goes on reading as it did."""
        if not is_decoder(config):
            if attention == "causal":
                raise UserError(f"--decoder_attention causal is for decoders, and {config.model_type} is not one.")
        elif attention:
            make_reader(config, causal=attention == "causal")
            is_tried = attention == "bidirectional" and not encoder_class(config).packed
            if is_tried and (reason := why_only_causal(config, self.trust_remote_code)):
                raise UserError(
                    f"This {config.model_type} decoder cannot read in both directions: {reason}. Choose another "
                    "model, or accept a weaker reader with --decoder_attention causal."
                )
        elif is_causal(config) and not reads_end_token(config):
            log.warning(
                "This decoder stays causal, so no token sees the rest of its own answer. "
                "A new run with --decoder_attention bidirectional should read better."
            )

    def tokenizer(self, do_lower_case: bool | None = None) -> Any:
        tokenizer = tokenizer_of(self.path, self.trust_remote_code, do_lower_case)
        if reads_end_token(self.config):
            give_decoder_template(tokenizer)
        elif noted(self.config, "reads_passage_first"):
            give_passage_first_template(tokenizer)
        return tokenizer

    def weights(self, encoder: Encoder) -> StoredWeights:
        prefixes, modules = [encoder.stored_prefix], {"qa_outputs": "head.span"}
        if self.is_transformers_reader:
            prefixes += ["transformer"] * is_decoder(self.config)  # as in `LlamaForQuestionAnswering` and its like
            modules = renames_for(self.config)
        return StoredWeights(self.path, prefixes, modules, safetensors_only=self.spec is not None)

    def is_ours(self, name: str) -> bool:
        """Whether a stored weight may belong to a model of ours, and not to a pretraining task."""
        return self.spec is not None or name.startswith("head.")


@dataclass
class Transfer:
    """The weights beyond the encoder's that came from the earlier model, are new, or were left behind."""

    kept: set[str] = field(default_factory=set)
    added: set[str] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        fates = {"kept": self.kept, "added": self.added, "dropped": self.dropped - self.added}
        parts = {fate: _parts(names, set().union(*fates.values()) - names) for fate, names in fates.items()}
        parts["kept"].insert(0, "encoder")
        return "; ".join(f"{fate}: {', '.join(names) or 'nothing'}" for fate, names in parts.items())


def _parts(names: set[str], others: set[str]) -> list[str]:
    """The largest modules that hold some of `names` and none of `others`."""

    def paths(name: str) -> list[str]:
        return list(accumulate(name.removeprefix("head.").split("."), "{}.{}".format))

    mixed = {path for name in others for path in paths(name)}
    return sorted({next((path for path in paths(name) if path not in mixed), name) for name in names})


class _WeightsWithoutStorage(TorchFunctionMode):
    """Layers start their weights with `torch.empty`, which then takes no memory. It acts on this thread alone.

    Buffers, such as position ids, are computed by other functions, and so are built as usual.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))


def empty_encoder(
    folder: ModelFolder, spec: ModelSpec, *, packed: bool = True, dropout: float | None = None
) -> tuple[Encoder, Any]:
    """The encoder without its weights, checked against the windows, and the configuration that it runs with."""
    config = copy.deepcopy(folder.config)
    for name, value in config.to_dict().items():
        if dropout is not None and "dropout" in name and isinstance(value, int | float):
            setattr(config, name, dropout)
    with _WeightsWithoutStorage():
        encoder = encoder_class(config, packed)(config, folder.trust_remote_code)
    for name in ("max_seq_length", "max_source_length"):
        length = getattr(spec.windows, name)
        if encoder.max_length and length and length > encoder.max_length:
            raise UserError(f"--{name} is {length}, but this encoder reads at most {encoder.max_length} tokens.")
    return encoder, config


def build_model(
    folder: ModelFolder,
    spec: ModelSpec,
    *,
    fused: bool = False,
    packed: bool = True,
    dropout: float | None = None,
    changes: Sequence[Callable[[Model], None]] = (),
    place: Callable[[nn.Module], object] = lambda module: None,
) -> tuple[Model, Transfer]:
    """`place` is called on each module as soon as it has its weights, so ZeRO-3 can shard it before the next."""
    encoder, config = empty_encoder(folder, spec, packed=packed, dropout=dropout)
    model = Model(encoder, config, spec, fused, changes)
    pretrained = {
        name: slots
        for name, slots in model.layout.items()
        if name.startswith("encoder.") and slots[0].name not in model.added_weights
    }
    needed = [slot.name for slots in pretrained.values() for slot in slots]
    weights = pretrained_weights(folder, encoder, needed)

    transfer = Transfer()
    buffers = {name: buffer for name, buffer in persistent_buffers(model).items() if name in weights}
    for name, buffer in buffers.items():
        if weights[name].shape == buffer.shape:
            buffer.copy_(weights[name])
    for path, module in reversed(list(model.named_modules())):  # children before their parents
        own = {attribute: f"{path}.{attribute}" for attribute, _ in module.named_parameters(recurse=False)}
        for attribute, name in own.items():
            if name in pretrained:
                _load_pretrained(module, attribute, model.layout[name], weights, folder.path)
            elif name in model.layout and not _is_new_adapter(name, model, weights):
                _take_over(getattr(module, attribute), model.layout[name], model.head_class, weights, transfer)
        if own:
            place(module)
    transfer.dropped = set(filter(folder.is_ours, weights)) - {*needed, *buffers, *transfer.kept}
    return model, transfer


def moving_to(device: torch.device, dtype: torch.dtype) -> Callable[[nn.Module], None]:
    """A `place` for `build_model`. Each part moves as soon as it is read, so the host never holds the whole model."""

    def place(module: nn.Module) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.to(device, dtype)

    return place


def pretrained_weights(folder: ModelFolder, encoder: Encoder, needed: Collection[str]) -> Mapping[str, Tensor]:
    """The folder's weights under the names that the model stores them by, which should include all those `needed`."""

    def of_kept_layers(weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if not folder.kept_layers:
            return weights
        return Renamed(weights, renumbered(weights, folder.kept_layers, folder.stored_layers))

    stored = folder.weights(encoder)
    weights = of_kept_layers(stored)
    return weights if all(name in weights for name in needed) else of_kept_layers(_converted(folder, stored))


def load_encoder(folder: ModelFolder, device: torch.device, dtype: torch.dtype) -> Encoder:
    """With its weights, and no head."""
    spec = ModelSpec(HeadSettings(head="span"), WindowSettings(max_seq_length=16), AnswerSettings())
    return build_model(folder, spec, place=moving_to(device, dtype))[0].encoder.to(device, dtype)


def persistent_buffers(model: Model) -> dict[str, Tensor]:
    """What is stored besides the parameters, such as the running means of a user's head."""
    return {
        model.stored_names(f"{path}.{name}")[0]: buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def _is_new_adapter(name: str, model: Model, weights: Mapping[str, Tensor]) -> bool:
    """What a technique has added to the encoder has its values already, and is no news for the log."""
    return name.startswith("encoder.") and not any(slot.name in weights for slot in model.layout[name])


def _load_pretrained(
    module: nn.Module, attribute: str, slots: list[Slot], weights: Mapping[str, Tensor], path: Path
) -> None:
    empty = getattr(module, attribute)
    parameter = nn.Parameter(torch.zeros(empty.shape), empty.requires_grad)
    setattr(module, attribute, parameter)
    for slot in slots:
        source = weights.get(slot.name)
        if source is None or source.shape != slot.shape:
            raise UserError(f"{path} has no weight {slot.name} of the shape {list(slot.shape)}.")
        slot.of(parameter.data).copy_(source)


def _take_over(
    parameter: Tensor, slots: list[Slot], head: type[Head], weights: Mapping[str, Tensor], transfer: Transfer
) -> None:
    for slot in slots:
        fresh = slot.of(parameter.data)
        start = head.take_over(slot.name, fresh, weights)
        if start is not None:
            fresh.copy_(start)
        (transfer.kept if start is not None and slot.name in weights else transfer.added).add(slot.name)


def _converted(folder: ModelFolder, stored: StoredWeights) -> dict[str, Tensor]:
    """Some types store their weights under other names, which only transformers can convert. This loads them whole."""
    is_known_reader = folder.is_transformers_reader and type(folder.config) in MODEL_FOR_QUESTION_ANSWERING_MAPPING
    loader = AutoModelForQuestionAnswering if is_known_reader else AutoModel
    try:
        model, report = loader.from_pretrained(
            folder.path, trust_remote_code=folder.trust_remote_code, dtype=torch.float32, output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"The weights in {folder.path} cannot be loaded: {first_line(error)}") from None
    missing = {name.removeprefix(f"{model.base_model_prefix}.") for name in report["missing_keys"]}
    bare = model.base_model.state_dict()
    found = {
        name: tensor for name, tensor in bare.items() if name not in missing and name not in report["missing_keys"]
    }
    return found | {
        name: stored[name]
        for name in stored
        if name not in found and (folder.is_ours(name) or name.startswith("answer_layers."))
    }
