"""Explicit span-sentence prediction (Wang, Zhao, Zhao and Shen 2021): find the sub-sentence, then the span."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mrc_ds.data.batches import Batch, Ragged
from mrc_ds.heads.contract import HeadConfig
from mrc_ds.ops.attention import attention
from mrc_ds.ops.dropout import dropout
from mrc_ds.ops.pooling import segment_mean


class Block(nn.Module):
    """Block(x, y) = LayerNorm(x + GELU(Linear(MultiHead(x, y, y)))), within each window."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        self.query = config.linear(config.width, config.width)
        self.key_value = config.linear(config.width, 2 * config.width)
        self.output = config.linear(config.width, config.width)
        self.linear = config.linear(config.width, config.width)
        self.norm = nn.LayerNorm(config.width, config.norm_eps)

    def forward(self, x: Tensor, y: Tensor, x_runs: Ragged, y_runs: Ragged) -> Tensor:
        config = self.config
        query = self.query(x).unflatten(1, (config.heads, -1))
        key, value = self.key_value(y).unflatten(1, (2, config.heads, -1)).unbind(1)
        chance = config.attention_dropout * self.training
        read = attention(query, key, value, x_runs, y_runs, scale=query.shape[2] ** -0.5, dropout=chance)
        update = functional.gelu(self.linear(self.output(read.flatten(1))))
        normed: Tensor = self.norm(x + dropout(update, config.dropout * self.training))
        return normed


class SentenceReader(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.alpha = config.settings.esp_alpha
        self.ssl = Block(config) if config.settings.esp_ssl else None
        self.fcl = Block(config) if config.settings.esp_fcl else None
        self.sentence = config.linear(config.width, 2)

    def forward(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """From H [Tt, h]: H' [Tt, h], and each segment's logits as the answer's first and last [S, 2]."""
        sentences = segment_mean(tokens, batch.segment_offsets)  # S: [S, h]
        if self.ssl is not None:
            sentences = self.ssl(sentences, sentences, batch.segments, batch.segments)  # H_s
        if self.fcl is not None:
            fused = self.fcl(tokens, sentences, batch.targets, batch.segments)  # F: [Tt, h]
            tokens = torch.lerp(fused, tokens, self.alpha)  # H'
        return tokens, self.sentence(sentences)
