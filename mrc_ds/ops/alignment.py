"""Word alignment from a multilingual encoder's middle layer, with no training (Jalili Sabet et al. 2020, SimAlign).

T is the passage that a span is carried to, and M the one that it comes from.
"""

import torch
from torch import Tensor
from torch.nn import functional

SHARPNESS = 40
_MOST_ROWS = 1024  # of T that are held against all of M, so that the work grows only in proportion to their lengths


class Alignment:
    def __init__(self, target: Tensor, source: Tensor) -> None:
        """The states of the two passages' tokens, [n, h] and [m, h]."""
        self.target, self.source = (functional.normalize(x.float() - x.float().mean(0)) for x in (target, source))

    def likeness(self) -> float:
        """The mean over T's tokens of their best cosine in M. It tells a translation from another passage."""
        rows = self.target[:: len(self.target) // _MOST_ROWS + 1]
        return float((rows @ self.source.T).amax(1).mean())

    def shares(self, span: slice) -> Tensor:
        """r [n]: each of T's tokens' share in a span of M's tokens.

        With S = 40 · X_T X_Mᵀ and q marking the span, r = ½ · softmax_rows(S) q + ½ · min(1, softmax_columns(S) q).
        """
        inside = SHARPNESS * self.target @ self.source[span].T  # [n, span]
        near = inside.amax(1).topk(min(len(inside), _MOST_ROWS)).indices
        totals = (SHARPNESS * self.target[near] @ self.source.T).logsumexp(1)
        by_rows = torch.zeros_like(inside[:, 0]).index_copy_(0, near, (inside[near].logsumexp(1) - totals).exp())
        return (by_rows + inside.softmax(0).sum(1).clamp(max=1)) / 2
