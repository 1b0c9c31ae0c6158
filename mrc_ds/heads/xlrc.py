"""Reading a passage with its translations (Wu, Xu, Hou, Chang and Liu 2021)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mrc_ds.data.batches import Batch
from mrc_ds.heads.contract import HeadConfig
from mrc_ds.ops.attention import attention


class MultilingualReader(nn.Module):
    """SAA and MLA. As Ã = (A_T B_T)(A_M B_M)ᵀ, SAA is ordinary one-head attention and stores no L×L matrix."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.scale = config.width**-0.5 if config.settings.xlrc_scale == "sqrt" else 1.0
        # One block of MLA's matrix per language, by name. The prefix lets a language be called `to` or `cpu`.
        self.blocks = nn.ModuleDict(
            {f"from_{language}": config.linear(config.width, config.width, bias=False) for language in config.languages}
        )
        self.bias = nn.Parameter(torch.zeros(config.width))
        self.norm = nn.LayerNorm(config.width, config.norm_eps)
        self.span = config.linear(config.width, 2, bias=False)  # the span layer's columns for the second half of G

    def forward(self, hidden: Tensor, target: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """From B [T, h] and its target rows B_T: what LayerNorm(B_T + C) adds to the span logits, [Tt, 2]."""
        pairs = batch.pairs
        if pairs is None:  # every C_M is 0
            return self.span(self.norm(target + self.bias)), {}
        one_head = hidden.unsqueeze(1)
        # The packed batch holds the targets and all sources, so one call gives U_T and every U_M.
        attended = attention(one_head, one_head, one_head, batch.windows, batch.windows, scale=1.0)
        read = attention(  # C_M = attn(U_T, U_M, B_M), for every pair of windows
            attended.index_select(0, pairs.target_rows),
            attended.index_select(0, pairs.source_rows),
            one_head.index_select(0, pairs.source_rows),
            pairs.targets,
            pairs.sources,
            scale=self.scale,
        )
        rows, width = target.shape
        side_by_side = read.new_zeros(rows * len(self.blocks), width).index_copy_(0, pairs.slots, read.squeeze(1))
        weight = torch.cat([block.weight for block in self.blocks.values()], dim=1)  # type: ignore[misc]
        mixed = functional.linear(side_by_side.view(rows, -1), weight, self.bias)  # C: [Tt, h]
        return self.span(self.norm(target + mixed)), {"self_attended": attended.detach().squeeze(1)}
