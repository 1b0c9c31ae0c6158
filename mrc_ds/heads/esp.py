"""ESP, explicit span-sentence prediction: find the segment, then the span.

Wang, Zhao, Zhao and Shen 2021, "What If Sentence-hood is Hard to Define". A segment is the paper's sub-sentence. The
stored weight and the logged loss keep the paper's word.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from mrc_ds.data.batches import Batch, Ragged
from mrc_ds.heads.contract import AttentionView, HeadConfig, SegmentView, boundary_loss
from mrc_ds.heads.span import Features, SpanHead
from mrc_ds.ops.attention import attention
from mrc_ds.ops.dropout import dropout
from mrc_ds.ops.pooling import segment_mean
from mrc_ds.settings.schema import Group, setting


@dataclass(frozen=True, kw_only=True)
class ESPSettings(Group):
    """ESP"""

    esp_alpha: float = setting(0.5, "α: the encoder's share in the fused tokens.", at_least=0, at_most=1)
    esp_beta: float = setting(0.8, "β: the span's share in the loss.", at_least=0, at_most=1)
    esp_ssl: bool = setting(True, "Use SSL, the self-attention layer over segments.")
    esp_fcl: bool = setting(True, "Use FCL, the fusion cross-attention layer.")
    esp_spe: bool = setting(True, "Use SPE, the embedding of each segment's position.")


class SegmentPositions(nn.Module):
    """SPE: a row for each segment number. It starts at zero, so that step 0 is the pretrained model."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(config.max_segments, config.embedding_width))

    def forward(self, batch: Batch) -> Tensor:
        return functional.embedding(batch.segment_numbers, self.weight)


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


class SegmentLayers(nn.Module):
    def __init__(self, config: HeadConfig, settings: ESPSettings) -> None:
        super().__init__()
        self.alpha = settings.esp_alpha
        self.ssl = Block(config) if settings.esp_ssl else None
        self.fcl = Block(config) if settings.esp_fcl else None
        self.sentence = config.linear(config.width, 2)

    def forward(self, tokens: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """From H [Tt, h]: H' [Tt, h], and each segment's logits as the answer's first and last [S, 2]."""
        segments = segment_mean(tokens, batch.segment_offsets)  # S: [S, h], Eq. 1
        if self.ssl is not None:
            segments = self.ssl(segments, segments, batch.segments, batch.segments)  # H_s, Eq. 2 and 3
        if self.fcl is not None:
            fused = self.fcl(tokens, segments, batch.targets, batch.segments)  # F: [Tt, h], Eq. 6
            tokens = torch.lerp(fused, tokens, self.alpha)  # H' = α·H + (1 − α)·F, Eq. 7
        return tokens, self.sentence(segments)  # Eq. 4


class ESPHead(SpanHead):
    settings_group = ESPSettings
    reads_segments = True
    default_scoring = "linear"  # what the authors' released code does
    loss_terms = ("sentence",)

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        settings = config.settings.part(ESPSettings)
        self.esp = SegmentLayers(config, settings)
        self.beta = settings.esp_beta

    def refine(self, features: Features, batch: Batch) -> None:
        super().refine(features, batch)
        features.tokens, segment_logits = self.esp(features.tokens, batch)  # the span layer reads H', Eq. 8 and 9
        labels = batch.parts.segment_shares if batch.parts else batch.segment_labels
        features.losses["sentence"] = boundary_loss(segment_logits, batch.segments, labels)  # L_s, Eq. 5
        features.weights |= {"span": self.beta, "sentence": 1 - self.beta}  # L = β·L_t + (1 − β)·L_s, Eq. 10
        features.details["segment_logits"] = segment_logits.detach()

    @classmethod
    def added_embeddings(cls, config: HeadConfig) -> dict[str, nn.Module]:
        own = {"spe": SegmentPositions(config)} if config.settings.part(ESPSettings).esp_spe else {}
        return super().added_embeddings(config) | own

    @classmethod
    def take_over(cls, name: str, fresh: Tensor, stored: Mapping[str, Tensor]) -> Tensor | None:
        if name == "spe.weight" and name in stored:  # --max_segments may have changed
            rows = stored[name][: len(fresh)]
            return torch.cat([rows, fresh[len(rows) :]])
        return super().take_over(name, fresh, stored)

    def report_views(self, details: Mapping[str, Tensor], batch: Batch) -> list[SegmentView | AttentionView]:
        return [*super().report_views(details, batch), SegmentView(details["segment_logits"].softmax(0))]
