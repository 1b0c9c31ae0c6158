"""Which encoder runs a configuration. A new packed family is one file, and its class in this list."""

from typing import Any

from mrc_ds.encoders.bert import BertEncoder
from mrc_ds.encoders.contract import Encoder
from mrc_ds.encoders.distilbert import DistilBertEncoder
from mrc_ds.encoders.ernie import ErnieEncoder
from mrc_ds.encoders.llama import LlamaEncoder
from mrc_ds.encoders.modernbert import ModernBertEncoder
from mrc_ds.encoders.padded import PaddedEncoder

PACKED_FAMILIES: list[type[Encoder]] = [BertEncoder, DistilBertEncoder, ErnieEncoder, ModernBertEncoder, LlamaEncoder]


def encoder_class(config: Any, packed: bool = True) -> type[Encoder]:
    """A model that brings its own code runs that code."""
    families = PACKED_FAMILIES if packed and not getattr(config, "auto_map", None) else []
    return next((family for family in families if family.accepts(config)), PaddedEncoder)
