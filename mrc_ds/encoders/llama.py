"""Llama, Mistral, Qwen2 and Qwen3 on packed tokens. `decoders.py` says how a decoder is made a reader."""

import re
from typing import Any

from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mrc_ds.data.batches import Batch, Ragged
from mrc_ds.encoders.contract import Encoded, PackedEncoder, RowWise
from mrc_ds.encoders.decoders import end_token_first, is_causal, reads_end_token
from mrc_ds.ops.attention import attention
from mrc_ds.ops.rotary import rotary_frequencies, rotary_tables, turned

# The other kinds of rotary positions change with the length of the batch's longest window.
_FIXED_ROTARY_KINDS = ("default", "linear", "llama3", "yarn")
# Our names for the weights, and those of transformers, under which they are stored.
_STORED_NAMES = {
    "words": ["embed_tokens"],
    "first.norm": ["input_layernorm"],
    "first.query": ["self_attn.q_proj"],
    "first.key_value": ["self_attn.k_proj", "self_attn.v_proj"],
    "first.query_norm": ["self_attn.q_norm"],
    "first.key_norm": ["self_attn.k_norm"],
    "rest.attended": ["self_attn.o_proj"],
    "rest.norm": ["post_attention_layernorm"],
    "rest.up": ["mlp.gate_proj", "mlp.up_proj"],
    "rest.down": ["mlp.down_proj"],
    "final": ["norm"],
}


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _has_attention_bias(config: Any) -> bool:
    return config.model_type in ("llama", "qwen3") and config.attention_bias


def _reach(config: Any, number: int) -> int | None:
    """How far a token of that layer sees. A causal sliding window counts the token itself, and a two-sided one not."""
    by_layer = config.model_type in ("qwen2", "qwen3")
    slides = config.layer_types[number] == "sliding_attention" if by_layer else config.model_type == "mistral"
    return config.sliding_window - is_causal(config) if slides and config.sliding_window else None


class Embeddings(nn.Module):
    """Nothing follows the look-up of the words."""

    def forward(self, words: Tensor, batch: Batch) -> Tensor:
        return words


class BeforeAttention(RowWise):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.head_width = width = _head_width(config)
        bias, norms_heads = config.model_type == "qwen2" or _has_attention_bias(config), config.model_type == "qwen3"
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.query = nn.Linear(config.hidden_size, config.num_attention_heads * width, bias)
        self.key_value = nn.Linear(config.hidden_size, 2 * config.num_key_value_heads * width, bias)
        self.query_norm = nn.RMSNorm(width, config.rms_norm_eps) if norms_heads else nn.Identity()
        self.key_norm = nn.RMSNorm(width, config.rms_norm_eps) if norms_heads else nn.Identity()

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The query is [T, heads, d]. Key and value may have fewer heads, each shared by a group of the query's."""
        normed = self.norm(hidden)
        query = self.query(normed).unflatten(1, (-1, self.head_width))
        key, value = self.key_value(normed).unflatten(1, (2, -1, self.head_width)).unbind(1)
        return turned(self.query_norm(query), cos, sin), turned(self.key_norm(key), cos, sin), value


class AfterAttention(RowWise):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, bias = config.hidden_size, config.model_type == "llama" and config.mlp_bias
        self.attended = nn.Linear(config.num_attention_heads * _head_width(config), width, _has_attention_bias(config))
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.up = nn.Linear(width, 2 * config.intermediate_size, bias)
        self.activation = ACT2FN[config.hidden_act]
        self.down = nn.Linear(config.intermediate_size, width, bias)

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        hidden = hidden + self.attended(context)
        gate, inner = self.up(self.norm(hidden)).chunk(2, dim=1)
        hidden = hidden + self.down(self.activation(gate) * inner)
        return hidden


class Layer(nn.Module):
    def __init__(self, config: Any, number: int) -> None:
        super().__init__()
        self.first, self.rest = BeforeAttention(config), AfterAttention(config)
        self.reach, self.causal, self.dropout = _reach(config, number), is_causal(config), config.attention_dropout

    def forward(self, hidden: Tensor, windows: Ragged, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = self.first(hidden, cos, sin)
        scale, chance = query.shape[2] ** -0.5, self.dropout if self.training else 0.0
        context = attention(
            query, key, value, windows, windows, scale=scale, dropout=chance, reach=self.reach, causal=self.causal
        )
        hidden = self.rest(hidden, context.flatten(1))
        return hidden


class LlamaEncoder(PackedEncoder):
    stored_prefix = "model"

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return (
            config.model_type in ("llama", "mistral", "qwen2", "qwen3")
            and config.rope_parameters["rope_type"] in _FIXED_ROTARY_KINDS
        )

    def __init__(self, config: Any, trust_remote_code: bool = False) -> None:
        super().__init__(config)
        self.embedding_width, self.reads_end_token = config.hidden_size, reads_end_token(config)
        self.head_width = _head_width(config)  # Qwen3's heads together are wider than the model
        # A model that is read as transformers reads it has no limit there, and so has none here.
        self.max_length = config.max_position_embeddings if self.reads_end_token else None
        # The frequencies are no buffer, which casting the model would round to half precision.
        if (kind := config.rope_parameters["rope_type"]) == "default":
            theta = config.rope_parameters["rope_theta"]
            self.frequencies, self.rotary_scale = rotary_frequencies(self.head_width, theta), 1.0
        else:
            self.frequencies, self.rotary_scale = ROPE_INIT_FUNCTIONS[kind](config)
        self.words = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embeddings = Embeddings()
        self.layers = nn.ModuleList(Layer(config, number) for number in range(config.num_hidden_layers))
        self.final = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def layer_inputs(self, batch: Batch) -> list[tuple[Tensor, ...]]:
        if self.frequencies.device != batch.positions.device:  # only once, so never while a graph is captured
            self.frequencies = self.frequencies.to(batch.positions.device)
        cos, sin = rotary_tables(batch.positions, self.frequencies)
        return [(cos * self.rotary_scale, sin * self.rotary_scale)] * len(self.layers)

    def forward(self, batch: Batch, extra: Tensor | None = None, with_middle: bool = False) -> Encoded:
        found = super().forward(batch, extra, with_middle)
        return found._replace(hidden=end_token_first(found.hidden, batch.windows)) if self.reads_end_token else found

    def stored_names(self, name: str) -> list[str]:
        layer, module, kind = re.findall(r"(layers\.\d+\.)?(.+)\.(\w+)", name)[0]
        return [f"{layer}{stored}.{kind}" for stored in _STORED_NAMES[module]]
