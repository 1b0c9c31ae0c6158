"""XLRC: reading a passage together with its translations.

Wu, Xu, Hou, Chang and Liu 2021, "A Multilingual Modeling Method for Span-Extraction Reading Comprehension". T is the
target language, and M each source. As Ã = A_T (B_T B_Mᵀ) A_Mᵀ = (A_T B_T)(A_M B_M)ᵀ, no L×L matrix has to be stored.

Unscaled, the three softmaxes are saturated, so their gradients are noise with spikes, and a random W_C soon drowns B_T
in the LayerNorm. The stable form has the same forward pass, but sends no gradient through queries and keys,
and starts W_C at 0.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from mrc_ds.data.batches import Batch
from mrc_ds.heads.contract import AttentionView, HeadConfig, SegmentView
from mrc_ds.heads.span import Features, SpanHead
from mrc_ds.ops.attention import attention
from mrc_ds.settings.schema import Group, setting


@dataclass(frozen=True, kw_only=True)
class XLRCSettings(Group):
    """XLRC"""

    xlrc_form: Literal["stable", "published"] = setting("stable", "published trains as the paper does.")
    xlrc_scale: Literal["none", "sqrt"] = setting(
        "none", "sqrt divides the attention across languages by the root of the width."
    )


class MultilingualAttention(nn.Module):
    def __init__(self, config: HeadConfig, settings: XLRCSettings) -> None:
        super().__init__()
        self.languages = config.languages
        self.stable = settings.xlrc_form == "stable"
        self.scale = config.width**-0.5 if settings.xlrc_scale == "sqrt" else 1.0
        # W_C, one block for each language, by name. The prefix lets a language be called `to` or `cpu`.
        blocks = {f"from_{name}": config.linear(config.width, config.width, bias=False) for name in config.languages}
        for block in blocks.values() if self.stable else ():
            nn.init.zeros_(block.weight)
        self.blocks = nn.ModuleDict(blocks)
        self.bias = nn.Parameter(torch.zeros(config.width))
        self.norm = nn.LayerNorm(config.width, config.norm_eps)
        self.span = config.linear(config.width, 2, bias=False)  # the span layer's columns for the second half of G

    def forward(self, hidden: Tensor, target: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """From B [T, h] and its target rows B_T: what LayerNorm(B_T + C) adds to the span logits [Tt, 2], and U."""
        pairs = batch.pairs
        if pairs is None:  # every C_M is 0
            return self.span(self.norm(target + self.bias)), None
        values = hidden.unsqueeze(1)  # one head, of the whole width
        keys = values.detach() if self.stable else values
        # U = softmax(B Bᵀ) B, Eq. 5 to 7. The batch holds the targets and all sources, so one call gives them all.
        attended = attention(keys, keys, keys, batch.windows, batch.windows, scale=1.0)
        read = attention(  # SAA: C_M = softmax(U_T U_Mᵀ) B_M for every pair of windows, Eq. 8 to 13
            attended.index_select(0, pairs.target_rows),
            attended.index_select(0, pairs.source_rows),
            values.index_select(0, pairs.source_rows),
            pairs.targets,
            pairs.sources,
            scale=self.scale,
        )
        rows, width = target.shape
        side_by_side = read.new_zeros(rows * len(self.blocks), width).index_copy_(0, pairs.slots, read.squeeze(1))
        weight = torch.cat([block.weight for block in self.blocks.values()], dim=1)  # type: ignore[misc]
        mixed = functional.linear(side_by_side.view(rows, -1), weight, self.bias)  # MLA: C [Tt, h], Eq. 14 to 17
        return self.span(self.norm(target + mixed)), attended.detach().squeeze(1)


class XLRCHead(SpanHead):
    settings_group = XLRCSettings
    reads_translations = True

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        self.xlrc = MultilingualAttention(config, config.settings.part(XLRCSettings))

    def refine(self, features: Features, batch: Batch) -> None:
        """The span layer reads G = concat(B_T, LayerNorm(B_T + C)), Eq. 18 to 20: the sum of a layer on each half."""
        super().refine(features, batch)
        second_half, attended = self.xlrc(features.hidden, features.target, batch)
        features.added_logits.append(second_half)
        if attended is not None:
            features.details["self_attended"] = attended

    @classmethod
    def take_over(cls, name: str, fresh: Tensor, stored: Mapping[str, Tensor]) -> Tensor | None:
        if name == "head.xlrc.span.weight" and name not in stored and "head.span.weight" in stored:
            return torch.zeros_like(fresh)  # widening a trained span layer must not change its predictions
        return super().take_over(name, fresh, stored)

    def report_views(self, details: Mapping[str, Tensor], batch: Batch) -> list[SegmentView | AttentionView]:
        """softmax(Ã) for each translation."""
        views, pairs, languages = super().report_views(details, batch), batch.pairs, self.xlrc.languages
        if pairs is None:
            return views
        attended, slots = details["self_attended"], pairs.slots[pairs.targets.offsets[:-1]].tolist()
        for slot, rows in zip(slots, pairs.source_rows.split(pairs.sources.offsets.diff().tolist()), strict=True):
            weights = (attended[: batch.targets.rows] @ attended[rows].T * self.xlrc.scale).softmax(1)
            title = f"XLRC's attention to the translation ({languages[slot % len(languages)]})"
            views.append(AttentionView(title, weights, rows))
        return views
