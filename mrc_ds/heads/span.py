"""The span layer, alone or on top of ESP and XLRC: the four heads that ship."""

from torch import Tensor, nn

from mrc_ds.data.batches import Batch
from mrc_ds.heads.contract import HeadConfig, HeadOutput, boundary_loss
from mrc_ds.heads.esp import SentenceReader
from mrc_ds.heads.xlrc import MultilingualReader


class SpanHead(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.span = config.linear(config.width, 2)
        self.esp = SentenceReader(config) if config.settings.has_esp else None
        self.xlrc = MultilingualReader(config) if config.settings.has_xlrc else None
        self.beta = config.settings.esp_beta

    def forward(self, hidden: Tensor, batch: Batch) -> HeadOutput:
        target = tokens = hidden if batch.pairs is None else hidden[: batch.targets.rows]  # H or B_T: [Tt, h]
        losses, weights, details = {}, {}, {}
        if self.esp is not None:
            tokens, segment_logits = self.esp(target, batch)  # H'
            losses["sentence"] = boundary_loss(segment_logits, batch.segments, batch.segment_labels)  # L_s
            weights = {"span": self.beta, "sentence": 1 - self.beta}
            details["segment_logits"] = segment_logits.detach()
        logits = self.span(tokens)
        if self.xlrc is not None:  # a linear layer on G is the sum of one on each of its halves
            second_half, attended = self.xlrc(hidden, target, batch)
            logits, details = logits + second_half, details | attended
        return HeadOutput(logits, losses, weights, details)
