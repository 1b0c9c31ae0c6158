"""Any other model that transformers loads, padded on the way in and packed again on the way out."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForTextEncoding

from mrc_ds.data.batches import Batch, Ragged
from mrc_ds.encoders.answer_layers import answer_layers_of
from mrc_ds.encoders.contract import Encoded, Encoder, middle_layer
from mrc_ds.encoders.conventions import T5_TYPES, noted, reads_token_types
from mrc_ds.encoders.decoders import end_token_first, reads_end_token
from mrc_ds.system.errors import UserError, first_line

# Their convolutions, pooling or approximations take in the padding, whatever the mask says.
_SEE_PADDING = ("bigbird_pegasus", "convbert", "fnet", "funnel", "mobilebert", "mra", "nystromformer", "yoso")
_POSITION_TABLES = ("position_embeddings", "embed_positions", "wpe")
Inputs = dict[str, Tensor]  # the arguments of the transformers model, each [windows, longest, ...]


@contextmanager
def _refusing(config: Any) -> Iterator[None]:
    """These are the errors with which a model says that it needs another input, or another library."""
    try:
        yield
    except (AttributeError, ImportError, NotImplementedError, TypeError, ValueError) as error:
        raise UserError(f"transformers cannot run this {config.model_type} on text: {first_line(error)}") from error


def _longest_input(model: Any) -> int | None:
    """Relative and rotary positions have no limit."""
    limits = []
    for name, table in model.named_modules():
        if name.endswith(_POSITION_TABLES) and hasattr(table, "weight"):
            after_padding = table.padding_idx + 1 if getattr(table, "padding_idx", None) else 0
            limits.append(len(table.weight) - getattr(table, "offset", after_padding))
    if model.config.model_type == "gptj" or limits:  # GPT-J computes its rotary table in advance
        limits.append(getattr(model.config, "max_position_embeddings", None) or min(limits))
    return min(limits, default=None)


def _share_one_embedding(model: Any) -> None:
    """An encoder-decoder has three modules with one weight. As one module, they are loaded and sharded once."""
    words = model.get_input_embeddings()
    for name, module in list(model.named_modules()):
        if module is not words and getattr(module, "weight", None) is words.weight:
            model.set_submodule(name, words)


class PaddedEncoder(Encoder):
    packed = False

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return True

    def __init__(self, config: Any, trust_remote_code: bool = False) -> None:
        super().__init__()
        self.config, self.has_decoder = config, getattr(config, "is_encoder_decoder", False)
        if hasattr(config, "use_cache"):
            config.use_cache = False
        if config.model_type == "funnel":  # AutoModel has two classes for it, and the other pools its tokens
            config.architectures = ["FunnelModel"]
        loader = AutoModelForTextEncoding if config.model_type in T5_TYPES and not self.has_decoder else AutoModel
        with _refusing(config):
            self.model = loader.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32)
            self.embedding_width = self.model.get_input_embeddings().weight.shape[1]
        _share_one_embedding(self.model)
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler = nn.Identity()  # some models call it without asking whether there is one
        self.answer_layers = answer_layers_of(config)
        self.width = getattr(config, "word_embed_proj_dim", config.hidden_size)  # OPT may project its last layer
        self.stored_prefix, self.middle_layer = self.model.base_model_prefix, middle_layer(config)
        self.max_length = _longest_input(self.model)
        self.pad_id = getattr(config, "pad_token_id", None) or 0
        accepts_types = "token_type_ids" in inspect.signature(self.model.forward).parameters
        self.has_types = accepts_types and reads_token_types(config)
        self.windows_apart = False

    def prepare_to_answer(self) -> None:
        # Training cannot do this, as under ZeRO every rank must call each layer equally often.
        self.windows_apart = self.config.model_type in _SEE_PADDING

    def forward(self, batch: Batch, extra: Tensor | None = None, with_middle: bool = False) -> Encoded:
        inputs, places = self._inputs(batch, extra)
        read = self._read_apart if self.windows_apart and places.runs > 1 else self._read
        last, *middle = (places.unpad(states) for states in read(inputs, with_middle))
        hidden = self.answer_layers(last)
        return Encoded(end_token_first(hidden, batch.windows) if reads_end_token(self.config) else hidden, *middle)

    def _inputs(self, batch: Batch, extra: Tensor | None) -> tuple[Inputs, Ragged]:
        """With them comes each token's place among the padded rows."""
        config, places = self.config, batch.windows
        if noted(config, "reads_passage_first"):
            places = _in_order_of_types(places, batch.types)
        ids = places.pad(batch.ids, self.pad_id)
        inputs = {"attention_mask": places.pad(torch.ones_like(batch.ids))}
        if extra is None:
            inputs["input_ids"] = ids
        else:
            inputs["inputs_embeds"] = places.pad(self.model.get_input_embeddings()(batch.ids) + extra)
        if self.has_types:
            inputs["token_type_ids"] = places.pad(batch.types)
        if noted(config, "attends_to_question"):
            inputs["global_attention_mask"] = ((ids == config.sep_token_id).cumsum(1) == 0) * inputs["attention_mask"]
        if self.has_decoder:  # which reads the window again, one token late. mBART begins with the window's last
            last = batch.ids[batch.windows.offsets[1:].long() - 1, None]
            first = last if config.model_type == "mbart" else torch.full_like(last, config.decoder_start_token_id)
            inputs["decoder_input_ids"] = torch.cat([first, ids[:, :-1]], dim=1)
        return inputs, places

    def _read(self, inputs: Inputs, with_middle: bool) -> list[Tensor]:
        """The last layer, and the middle one if it is asked for, each [windows, longest, h]."""
        with _refusing(self.config):
            output = self.model(**inputs, **({"output_hidden_states": True} if with_middle else {}), return_dict=True)
        if not with_middle:
            return [output.last_hidden_state]
        middle = (output.encoder_hidden_states if self.has_decoder else output.hidden_states)[self.middle_layer]
        longest = inputs["attention_mask"].shape[1]
        if middle.shape[1] < longest:
            raise UserError(f"The middle layers of {self.config.model_type} pool their tokens, so they align no words.")
        return [output.last_hidden_state, middle[:, :longest]]

    def _read_apart(self, inputs: Inputs, with_middle: bool) -> list[Tensor]:
        """One window at a time, so that no answer depends on the other questions of its batch."""
        read = [
            self._read({name: rows[None, number, :length] for name, rows in inputs.items()}, with_middle)
            for number, length in enumerate(inputs["attention_mask"].sum(1).tolist())
        ]
        return [nn.utils.rnn.pad_sequence([own[0] for own in layer], True) for layer in zip(*read, strict=True)]

    def stored_names(self, name: str) -> list[str]:
        return [name.removeprefix("model.")]

    def checkpoint_layers(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UserError(f"transformers has no --gradient_checkpointing for {self.model.config.model_type}.")
        # The non-reentrant form compares the shapes of saved weights, which ZeRO-3 has emptied by then.
        self.model.gradient_checkpointing_enable({"use_reentrant": True})

    def last_attention(self, batch: Batch, extra: Tensor | None) -> Tensor | None:
        self.model.set_attn_implementation("eager")
        inputs, places = self._inputs(batch, extra)
        with _refusing(self.config):
            layers = getattr(self.model(**inputs, output_attentions=True, return_dict=True), "attentions", None)
        if not layers or layers[-1] is None or layers[-1].shape[2:] != (places.longest, places.longest):
            return None  # such as Longformer, which forms only the weights within its reach
        own = places.slots[: int(places.offsets[1])]
        weights: Tensor = layers[-1][0].mean(0)[own][:, own]
        return weights

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Rotary frequencies move with the model, but stay in fp32: in half precision far positions would blur."""
        exact = {name: buffer for name, buffer in self.named_buffers() if name.endswith("inv_freq")}
        super()._apply(fn, recurse)
        for name, buffer in exact.items():
            path, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(path), attribute, buffer.to(self.get_buffer(name).device))
        return self


def _in_order_of_types(windows: Ragged, types: Tensor) -> Ragged:
    """Pads each window with its tokens sorted by type. For XLNet the passage has 0, the question 1 and `<cls>` 2."""
    order = (windows.slots // windows.longest * 3 + types).argsort(stable=True)
    return windows._replace(slots=torch.empty_like(order).index_copy_(0, order, windows.slots))
