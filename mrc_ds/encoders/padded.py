"""Any other encoder that `AutoModel` loads, padded on the way in and packed again on the way out."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModel

from mrc_ds.data.batches import Batch
from mrc_ds.encoders.contract import Encoded, Encoder, middle_layer
from mrc_ds.encoders.decoders import end_token_first, reads_end_token
from mrc_ds.system.errors import UserError


class PaddedEncoder(Encoder):
    packed = False

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return True

    def __init__(self, config: Any, trust_remote_code: bool = False) -> None:
        super().__init__()
        self.model = AutoModel.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32)
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler = None
        self.stored_prefix, self.middle_layer = self.model.base_model_prefix, middle_layer(config)
        self.embedding_width = self.model.get_input_embeddings().weight.shape[1]
        accepts_types = "token_type_ids" in inspect.signature(self.model.forward).parameters
        self.has_types = accepts_types and getattr(config, "type_vocab_size", 0) > 1
        self.pad_id = getattr(config, "pad_token_id", None) or 0
        positions = getattr(getattr(self.model, "embeddings", None), "position_embeddings", None)
        self.max_length = None  # relative positions have no limit
        if isinstance(positions, nn.Embedding):
            self.max_length = positions.num_embeddings - (positions.padding_idx + 1 if positions.padding_idx else 0)

    def forward(self, batch: Batch, extra: Tensor | None = None, with_middle: bool = False) -> Encoded:
        output = self._run(batch, extra, **({"output_hidden_states": True} if with_middle else {}))
        middle = batch.windows.unpad(output.hidden_states[self.middle_layer]) if with_middle else None
        hidden = batch.windows.unpad(output.last_hidden_state)
        return Encoded(end_token_first(hidden, batch.windows) if reads_end_token(self.model.config) else hidden, middle)

    def _run(self, batch: Batch, extra: Tensor | None, **options: Any) -> Any:
        windows = batch.windows
        inputs = {"attention_mask": windows.pad(torch.ones_like(batch.ids))}
        if extra is None:
            inputs["input_ids"] = windows.pad(batch.ids, self.pad_id)
        else:
            inputs["inputs_embeds"] = windows.pad(self.model.get_input_embeddings()(batch.ids) + extra)
        if self.has_types:
            inputs["token_type_ids"] = windows.pad(batch.types)
        return self.model(**inputs, **options, return_dict=True)

    def stored_names(self, name: str) -> list[str]:
        return [name.removeprefix("model.")]

    def checkpoint_layers(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UserError(f"transformers has no --gradient_checkpointing for {self.model.config.model_type}.")
        # The non-reentrant form compares the shapes of saved weights, which ZeRO-3 has emptied by then.
        self.model.gradient_checkpointing_enable({"use_reentrant": True})

    def last_attention(self, batch: Batch, extra: Tensor | None) -> Tensor | None:
        self.model.set_attn_implementation("eager")
        layers = self._run(batch, extra, output_attentions=True).attentions
        return layers[-1][0].mean(0) if layers else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Rotary frequencies move with the model, but stay in fp32: in half precision far positions would blur."""
        exact = {name: buffer for name, buffer in self.named_buffers() if name.endswith("inv_freq")}
        super()._apply(fn, recurse)
        for name, buffer in exact.items():
            path, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(path), attribute, buffer.to(self.get_buffer(name).device))
        return self
