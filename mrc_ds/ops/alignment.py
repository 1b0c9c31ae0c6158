"""Word alignment from a multilingual encoder's middle layer, with no training (Jalili Sabet et al. 2020, SimAlign).

T is the passage that a span is carried to, and M the one that it comes from. A translation keeps roughly the order of
its original, so we also count D, how far apart two tokens stand as shares of their passages.
"""

import torch
from torch import Tensor
from torch.nn import functional

_SHARPNESS, _ORDER = 40, 20  # S = 40 · X_T X_Mᵀ − 20 · D
_NEAR = 0.15  # the D up to which a match counts toward the likeness
_SHORT = 60  # tokens: in a passage of a sentence or two the order is freer, so D shrinks in proportion
_MOST_ROWS = 1024  # of one passage that are held against all of the other, so that the work stays linear


class Alignment:
    def __init__(self, target: Tensor, source: Tensor) -> None:
        """The states of the two passages' tokens, [n, h] and [m, h]."""
        self.target, self.source = (functional.normalize(x.float() - x.float().mean(0)) for x in (target, source))
        scale = min(len(source) / _SHORT, 1.0)
        self.target_places, self.source_places = (
            (torch.arange(len(x), device=x.device) + 0.5) * (scale / len(x)) for x in (target, source)
        )

    def likeness(self) -> float:
        """The mean over T's tokens of their best cosine in M, counting 0 where that match is far away.

        It tells a translation from another passage, even one on the same subject.
        """
        rows = slice(None, None, len(self.target) // _MOST_ROWS + 1)
        cosines, matches = (self.target[rows] @ self.source.T).max(1)
        return float((cosines * ((self.target_places[rows] - self.source_places[matches]).abs() < _NEAR)).mean())

    def shares(self, span: slice) -> Tensor:
        """r [n]: each of T's tokens' share in a span of M's tokens.

        With q marking the span, r = ½ · softmax_rows(S) q + ½ · min(1, softmax_columns(S) q).
        """
        inside = self._scores(slice(None), span)  # [n, span]
        rows = inside.amax(1).topk(min(len(inside), _MOST_ROWS)).indices
        by_rows = (inside[rows].logsumexp(1) - self._scores(rows, slice(None)).logsumexp(1)).exp()
        return inside.softmax(0).sum(1).clamp(max=1).index_add(0, rows, by_rows) / 2

    def carried(self, chances: Tensor) -> Tensor:
        """From some chances [m, k] for each of M's tokens to those [n, k] of the tokens of T that align with them.

        That is A · chances, with A = ½ · softmax_rows(S) + ½ · softmax_columns(S).
        """
        weights, columns = chances.amax(1).topk(min(len(chances), _MOST_ROWS))
        scores, chances = self._scores(slice(None), columns), chances[columns]  # [n, columns]
        rows = (scores + weights.log()).amax(1).topk(min(len(scores), _MOST_ROWS)).indices
        by_rows = (scores[rows] - self._scores(rows, slice(None)).logsumexp(1, keepdim=True)).exp() @ chances
        return (scores.softmax(0) @ chances).index_add(0, rows, by_rows) / 2

    def _scores(self, rows: Tensor | slice, columns: Tensor | slice) -> Tensor:
        distances = (self.target_places[rows, None] - self.source_places[columns]).abs()
        return _SHARPNESS * (self.target[rows] @ self.source[columns].T) - _ORDER * distances
