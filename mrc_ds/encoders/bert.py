"""BERT, RoBERTa, XLM-R and ELECTRA on packed tokens. It equals the transformers model."""

import re
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn
from transformers.activations import ACT2FN

from mrc_ds.data.batches import Batch, Ragged
from mrc_ds.encoders.contract import PackedEncoder, RowWise
from mrc_ds.encoders.conventions import reads_token_types
from mrc_ds.ops.attention import attention
from mrc_ds.ops.dropout import dropout

_COUNT_FROM_PAD = ("roberta", "xlm-roberta", "camembert")


class Shape(NamedTuple):
    """What families of this design call by different names in their configurations."""

    embedding_width: int
    inner_width: int
    token_types: int
    first_position: int
    activation: str
    norm_eps: float
    dropout: float
    attention_dropout: float  # of the attention's weights
    attended_dropout: float  # of its output
    task_types: int = 0


class Embeddings(nn.Module):
    """All that follows the look-up of the words."""

    def __init__(self, config: Any, shape: Shape) -> None:
        super().__init__()
        width, self.first_position = shape.embedding_width, shape.first_position
        self.positions = nn.Embedding(config.max_position_embeddings, width)
        self.types = nn.Embedding(shape.token_types, width) if shape.token_types else None
        self.reads_types = reads_token_types(config)
        self.tasks = nn.Embedding(shape.task_types, width) if shape.task_types else None
        self.norm = nn.LayerNorm(width, shape.norm_eps)
        self.project = nn.Linear(width, config.hidden_size) if width != config.hidden_size else nn.Identity()
        self.dropout = shape.dropout

    def forward(self, words: Tensor, batch: Batch) -> Tensor:
        if self.types is not None:
            words = words + (self.types(batch.types) if self.reads_types else self.types.weight[0])
        if self.tasks is not None:
            words = words + self.tasks.weight[0]
        positions = self.positions(batch.positions + self.first_position if self.first_position else batch.positions)
        embedded: Tensor = self.project(dropout(self.norm(words + positions), self.dropout * self.training))
        return embedded


class AfterAttention(RowWise):
    def __init__(self, width: int, shape: Shape) -> None:
        super().__init__()
        self.attended = nn.Linear(width, width)
        self.attended_norm = nn.LayerNorm(width, shape.norm_eps)
        self.up = nn.Linear(width, shape.inner_width)
        self.activation = ACT2FN[shape.activation]
        self.down = nn.Linear(shape.inner_width, width)
        self.norm = nn.LayerNorm(width, shape.norm_eps)
        self.attended_dropout, self.dropout = shape.attended_dropout, shape.dropout

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        first, second = (self.attended_dropout, self.dropout) if self.training else (0.0, 0.0)
        hidden = self.attended_norm(hidden + dropout(self.attended(context), first))
        hidden = self.norm(hidden + dropout(self.down(self.activation(self.up(hidden))), second))
        return hidden


class Layer(nn.Module):
    def __init__(self, config: Any, shape: Shape) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.rest = AfterAttention(config.hidden_size, shape)
        self.dropout = shape.attention_dropout

    def forward(self, hidden: Tensor, windows: Ragged) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(1, (3, self.heads, -1)).unbind(1)  # each [T, heads, d]
        chance = self.dropout if self.training else 0.0
        context = attention(query, key, value, windows, windows, scale=query.shape[2] ** -0.5, dropout=chance)
        hidden = self.rest(hidden, context.flatten(1))
        return hidden


class BertEncoder(PackedEncoder):
    MODEL_TYPES: ClassVar[tuple[str, ...]] = ("bert", "electra", *_COUNT_FROM_PAD)
    # Our names for the weights, and those of transformers, under which they are stored.
    LAYER_NAME = "encoder.layer.{}."
    STORED_NAMES: ClassVar[dict[str, list[str]]] = {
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

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return (
            config.model_type in cls.MODEL_TYPES
            and getattr(config, "position_embedding_type", "absolute") == "absolute"
            and not getattr(config, "is_decoder", False)
        )

    @staticmethod
    def shape_of(config: Any) -> Shape:
        return Shape(
            embedding_width=config.embedding_size if config.model_type == "electra" else config.hidden_size,
            inner_width=config.intermediate_size,
            token_types=config.type_vocab_size,
            first_position=config.pad_token_id + 1 if config.model_type in _COUNT_FROM_PAD else 0,
            activation=config.hidden_act,
            norm_eps=config.layer_norm_eps,
            dropout=config.hidden_dropout_prob,
            attention_dropout=config.attention_probs_dropout_prob,
            attended_dropout=config.hidden_dropout_prob,
        )

    def __init__(self, config: Any, trust_remote_code: bool = False) -> None:
        super().__init__(config)
        shape = self.shape_of(config)
        self.embedding_width = shape.embedding_width
        self.max_length = config.max_position_embeddings - shape.first_position
        self.stored_prefix = "roberta" if config.model_type in _COUNT_FROM_PAD else config.model_type
        self.words = nn.Embedding(config.vocab_size, shape.embedding_width)
        self.embeddings = Embeddings(config, shape)
        self.layers = nn.ModuleList(Layer(config, shape) for _ in range(config.num_hidden_layers))
        self.final = nn.Identity()

    def stored_names(self, name: str) -> list[str]:
        layer, module, kind = re.findall(r"(?:layers\.(\d+)\.)?(.+)\.(\w+)", name)[0]
        return [f"{layer and self.LAYER_NAME.format(layer)}{stored}.{kind}" for stored in self.STORED_NAMES[module]]
