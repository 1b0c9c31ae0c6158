"""Any other encoder that `AutoModel` loads, padded on the way in and packed again on the way out."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

from mrc_ds.data.batches import Batch


class PaddedEncoder(nn.Module):
    def __init__(self, config: Any, trust_remote_code: bool = False) -> None:
        super().__init__()
        self.model = AutoModel.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32)
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler = None
        self.embedding_width: int = self.model.get_input_embeddings().weight.shape[1]
        accepts_types = "token_type_ids" in inspect.signature(self.model.forward).parameters
        self.has_types = accepts_types and getattr(config, "type_vocab_size", 0) > 1
        self.pad_id = getattr(config, "pad_token_id", None) or 0
        positions = getattr(getattr(self.model, "embeddings", None), "position_embeddings", None)
        self.max_length: int | None = None  # relative positions have no limit
        if isinstance(positions, nn.Embedding):
            self.max_length = positions.num_embeddings - (positions.padding_idx + 1 if positions.padding_idx else 0)

    def forward(self, batch: Batch, extra: Tensor | None = None) -> Tensor:
        """H: [T, h]. `extra` is added to the word embeddings."""
        return batch.windows.unpad(self.run(batch, extra).last_hidden_state)

    def run(self, batch: Batch, extra: Tensor | None, **options: Any) -> Any:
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
