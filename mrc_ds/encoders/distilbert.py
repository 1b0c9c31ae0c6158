"""DistilBERT on packed tokens: BERT under other names, with no token types."""

from typing import Any, ClassVar

from mrc_ds.encoders.bert import BertEncoder, Shape


class DistilBertEncoder(BertEncoder):
    LAYER_NAME = "transformer.layer.{}."
    STORED_NAMES: ClassVar[dict[str, list[str]]] = BertEncoder.STORED_NAMES | {
        "qkv": ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
        "rest.attended": ["attention.out_lin"],
        "rest.attended_norm": ["sa_layer_norm"],
        "rest.up": ["ffn.lin1"],
        "rest.down": ["ffn.lin2"],
        "rest.norm": ["output_layer_norm"],
    }

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return bool(config.model_type == "distilbert")

    @staticmethod
    def shape_of(config: Any) -> Shape:
        return Shape(
            embedding_width=config.dim,
            inner_width=config.hidden_dim,
            token_types=0,
            first_position=0,
            activation=config.activation,
            norm_eps=1e-12,
            dropout=config.dropout,
            attention_dropout=config.attention_dropout,
            attended_dropout=0.0,
        )
