"""ModernBERT and mmBERT on packed tokens: rotary positions, and layers that attend locally or globally."""

import re
from typing import Any

from torch import Tensor, nn
from transformers.activations import ACT2FN

from mrc_ds.data.batches import Batch, Ragged
from mrc_ds.encoders.answer_layers import answer_layers_of
from mrc_ds.encoders.contract import Encoded, PackedEncoder, RowWise
from mrc_ds.ops.attention import attention
from mrc_ds.ops.dropout import dropout
from mrc_ds.ops.rotary import rotary_frequencies, rotary_tables, turned

# Our names for the weights, and those of transformers, under which they are stored.
_STORED_NAMES = {
    "words": "embeddings.tok_embeddings",
    "embeddings.norm": "embeddings.norm",
    "first.norm": "attn_norm",
    "first.qkv": "attn.Wqkv",
    "rest.attended": "attn.Wo",
    "rest.norm": "mlp_norm",
    "rest.up": "mlp.Wi",
    "rest.down": "mlp.Wo",
    "final": "final_norm",
    "answer_layers.dense": "answer_layers.dense",
    "answer_layers.norm": "answer_layers.norm",
}


def _norm(config: Any) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.norm_eps, bias=config.norm_bias)


class Embeddings(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.norm, self.dropout = _norm(config), config.embedding_dropout

    def forward(self, words: Tensor, batch: Batch) -> Tensor:
        return dropout(self.norm(words), self.dropout * self.training)


class BeforeAttention(RowWise):
    def __init__(self, config: Any, normed: bool) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.norm = _norm(config) if normed else nn.Identity()
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size, config.attention_bias)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Query, key and value, each [T, heads, d]. The first two are turned by their positions, in fp32 at least."""
        turning, value = self.qkv(self.norm(hidden)).unflatten(1, (3 * self.heads, -1)).split(2 * self.heads, dim=1)
        query, key = turned(turning, cos, sin).chunk(2, dim=1)
        return query, key, value


class AfterAttention(RowWise):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.attended = nn.Linear(width, width, config.attention_bias)
        self.norm = _norm(config)
        self.up = nn.Linear(width, 2 * config.intermediate_size, config.mlp_bias)
        self.activation = ACT2FN[config.hidden_activation]
        self.down = nn.Linear(config.intermediate_size, width, config.mlp_bias)
        self.attended_dropout, self.dropout = config.attention_dropout, config.mlp_dropout

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        first, second = (self.attended_dropout, self.dropout) if self.training else (0.0, 0.0)
        hidden = hidden + dropout(self.attended(context), first)
        inner, gate = self.up(self.norm(hidden)).chunk(2, dim=1)
        hidden = hidden + self.down(dropout(self.activation(inner) * gate, second))
        return hidden


class Layer(nn.Module):
    def __init__(self, config: Any, number: int) -> None:
        super().__init__()
        self.first = BeforeAttention(config, normed=number > 0)  # the embeddings end with a norm
        self.rest = AfterAttention(config)
        self.reach = config.sliding_window if config.layer_types[number] == "sliding_attention" else None
        self.dropout = config.attention_dropout

    def forward(self, hidden: Tensor, windows: Ragged, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = self.first(hidden, cos, sin)
        scale, chance = query.shape[2] ** -0.5, self.dropout if self.training else 0.0
        context = attention(query, key, value, windows, windows, scale=scale, dropout=chance, reach=self.reach)
        hidden = self.rest(hidden, context.flatten(1))
        return hidden


class ModernBertEncoder(PackedEncoder):
    stored_prefix = "model"

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return config.model_type == "modernbert" and all(
            config.rope_parameters[kind]["rope_type"] == "default" for kind in config.layer_types
        )

    def __init__(self, config: Any, trust_remote_code: bool = False) -> None:
        super().__init__(config)
        self.embedding_width, self.max_length = config.hidden_size, config.max_position_embeddings
        self.thetas = [config.rope_parameters[kind]["rope_theta"] for kind in config.layer_types]
        self.words = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Layer(config, number) for number in range(config.num_hidden_layers))
        self.final = _norm(config)
        self.answer_layers = answer_layers_of(config)

    def forward(self, batch: Batch, extra: Tensor | None = None, with_middle: bool = False) -> Encoded:
        found = super().forward(batch, extra, with_middle)
        return found._replace(hidden=self.answer_layers(found.hidden))

    def layer_inputs(self, batch: Batch) -> list[tuple[Tensor, ...]]:
        # The frequencies are no buffers, which casting the model would round to half precision.
        frequencies = {theta: rotary_frequencies(self.head_width, theta, batch.ids.device) for theta in {*self.thetas}}
        tables = {theta: rotary_tables(batch.positions, own) for theta, own in frequencies.items()}
        return [tables[theta] for theta in self.thetas]

    def stored_names(self, name: str) -> list[str]:
        layer, module, kind = re.findall(r"(layers\.\d+\.)?(.+)\.(\w+)", name)[0]
        return [f"{layer}{_STORED_NAMES[module]}.{kind}"]
