"""BERT, RoBERTa, XLM-R and ELECTRA on packed tokens, with no padding. It equals the transformers model."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from mrc_ds.data.batches import Batch, Ragged
from mrc_ds.ops.attention import attention
from mrc_ds.ops.dropout import dropout

_COUNT_FROM_PAD = ("roberta", "xlm-roberta", "camembert")
_TYPES = ("bert", "electra", *_COUNT_FROM_PAD)
# Our names for the weights, and those of transformers, under which they are stored.
_STORED_NAMES = {
    "words": ["embeddings.word_embeddings"],
    "embeddings.positions": ["embeddings.position_embeddings"],
    "embeddings.types": ["embeddings.token_type_embeddings"],
    "embeddings.norm": ["embeddings.LayerNorm"],
    "embeddings.project": ["embeddings_project"],
    "qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "rest.attended": ["attention.output.dense"],
    "rest.attended_norm": ["attention.output.LayerNorm"],
    "rest.up": ["intermediate.dense"],
    "rest.down": ["output.dense"],
    "rest.norm": ["output.LayerNorm"],
}


def why_not_packed(config: Any) -> str | None:
    if config.model_type not in _TYPES or getattr(config, "auto_map", None):
        return f"the type {config.model_type} has no packed form"
    if getattr(config, "position_embedding_type", "absolute") != "absolute" or getattr(config, "is_decoder", False):
        return "its attention is not the plain kind"
    return None


class Embeddings(nn.Module):
    """All that follows the look-up of the words."""

    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        self.first_position = config.pad_token_id + 1 if config.model_type in _COUNT_FROM_PAD else 0
        self.positions = nn.Embedding(config.max_position_embeddings, width)
        self.types = nn.Embedding(config.type_vocab_size, width)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.project = nn.Linear(width, config.hidden_size) if width != config.hidden_size else nn.Identity()
        self.dropout = config.hidden_dropout_prob

    def forward(self, words: Tensor, batch: Batch) -> Tensor:
        types = self.types(batch.types) if self.types.num_embeddings > 1 else self.types.weight
        positions = self.positions(batch.positions + self.first_position if self.first_position else batch.positions)
        embedded: Tensor = self.project(dropout(self.norm(words + types + positions), self.dropout * self.training))
        return embedded


class AfterAttention(nn.Module):
    """The rest of a layer. It sees only rows of tokens, so one compiled graph serves every layer and length."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.attended = nn.Linear(width, width)
        self.attended_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.up = nn.Linear(width, config.intermediate_size)
        self.activation = ACT2FN[config.hidden_act]
        self.down = nn.Linear(config.intermediate_size, width)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.dropout = config.hidden_dropout_prob

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        chance = self.dropout if self.training else 0.0
        hidden = self.attended_norm(hidden + dropout(self.attended(context), chance))
        hidden = self.norm(hidden + dropout(self.down(self.activation(self.up(hidden))), chance))
        return hidden


class Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.rest = AfterAttention(config)
        self.dropout = config.attention_probs_dropout_prob

    def forward(self, hidden: Tensor, windows: Ragged) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(1, (3, self.heads, -1)).unbind(1)  # each [T, heads, d]
        chance = self.dropout if self.training else 0.0
        context = attention(query, key, value, windows, windows, scale=query.shape[2] ** -0.5, dropout=chance)
        hidden = self.rest(hidden, context.flatten(1))
        return hidden

    def compile_rest(self) -> None:
        """Fuses dropout, residuals and norms, for any number of tokens."""

        def any_length(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            for tensor in inputs:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)

        self.rest.forward = torch.compile(self.rest.forward, fullgraph=True)  # type: ignore[method-assign]
        self.rest.register_forward_pre_hook(any_length)


class PackedEncoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embedding_width = config.embedding_size if config.model_type == "electra" else config.hidden_size
        self.words = nn.Embedding(config.vocab_size, self.embedding_width)
        embeddings = Embeddings(config, self.embedding_width)
        self.embeddings: nn.Module = embeddings
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.max_length: int | None = config.max_position_embeddings - embeddings.first_position

    def forward(self, batch: Batch, extra: Tensor | None = None) -> Tensor:
        """H: [T, h]. `extra` is added to the embeddings before their LayerNorm."""
        words = self.words(batch.ids)
        hidden: Tensor = self.embeddings(words if extra is None else words + extra, batch)
        for layer in self.layers:
            hidden = layer(hidden, batch.windows)
        return hidden

    def stored_names(self, name: str) -> list[str]:
        """The transformers weights whose rows, one after another, make this weight."""
        layer, module, kind = re.findall(r"(?:layers\.(\d+)\.)?(.+)\.(\w+)", name)[0]
        prefix = f"encoder.layer.{layer}." if layer else ""
        return [f"{prefix}{stored}.{kind}" for stored in _STORED_NAMES[module]]
