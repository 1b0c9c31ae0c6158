"""A reader: an encoder, a head, and the losses. It knows nothing of ZeRO."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mrc_ds.data.batches import Batch
from mrc_ds.data.examples import Kind
from mrc_ds.encoders.bert import PackedEncoder
from mrc_ds.encoders.padded import PaddedEncoder
from mrc_ds.heads.contract import HeadConfig, HeadOutput, boundary_loss, import_head
from mrc_ds.heads.span import SpanHead
from mrc_ds.modeling.fusing import Fused, Slot, layout_of
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import HEADS


class ModelOutput(NamedTuple):
    logits: Tensor  # [Tt, 2]
    kinds: Tensor | None  # [B, 4]: span, yes, no, none
    losses: dict[str, Tensor]  # `loss` and each of its terms, summed over the windows
    details: Mapping[str, Tensor]


def _first_of(config: Any, names: str, default: float) -> Any:
    return next((getattr(config, name) for name in names.split() if getattr(config, name, None) is not None), default)


class Model(nn.Module):
    def __init__(self, encoder: PackedEncoder | PaddedEncoder, config: Any, spec: ModelSpec, fused: bool) -> None:
        """`config` is the encoder's. With `fused`, weights are gathered into few parameters, for training."""
        super().__init__()
        self.spec = spec
        head_config = HeadConfig(
            width=config.hidden_size,
            heads=config.num_attention_heads,
            dropout=_first_of(config, "hidden_dropout_prob dropout mlp_dropout", 0.0),
            attention_dropout=_first_of(config, "attention_probs_dropout_prob attention_dropout", 0.0),
            norm_eps=_first_of(config, "layer_norm_eps norm_eps", 1e-12),
            init_std=_first_of(config, "initializer_range", 0.02),
            settings=spec.head,
            languages=spec.languages,
        )
        self.encoder = encoder
        self.spe: nn.Embedding | None = None
        if spec.head.has_esp and spec.head.esp_spe:  # zero, so that step 0 is the pretrained model
            rows = torch.zeros(spec.windows.max_segments, encoder.embedding_width)
            self.spe = nn.Embedding.from_pretrained(rows, freeze=False)
        ours = spec.head.head in HEADS
        self.head: nn.Module = SpanHead(head_config) if ours else import_head(spec.head.head)(head_config)
        self.verdict = head_config.linear(config.hidden_size, len(Kind)) if spec.yes_no else None
        if fused and ours:
            self.head = Fused(self.head)
        if fused and isinstance(encoder, PackedEncoder):
            encoder.embeddings = Fused(encoder.embeddings)
            encoder.layers = nn.ModuleList(map(Fused, encoder.layers))
        # For each parameter, where its weights lie, under their stored names. Taken now, before ZeRO-3 hides shapes.
        self.layout = {
            name: [part for slot in slots for part in self._as_stored(slot)] for name, slots in layout_of(self).items()
        }

    def stored_names(self, name: str) -> list[str]:
        """The encoder's weights have their transformers names, so `AutoModel` loads them from our folders too."""
        return self.encoder.stored_names(name.removeprefix("encoder.")) if name.startswith("encoder.") else [name]

    def _as_stored(self, slot: Slot) -> list[Slot]:
        names = self.stored_names(slot.name)
        shape = (slot.shape[0] // len(names), *slot.shape[1:]) if len(names) > 1 else slot.shape
        return [Slot(name, slot.offset + i * slot.size // len(names), shape) for i, name in enumerate(names)]

    def segment_embeddings(self, batch: Batch) -> Tensor | None:
        """SPE for the target windows, and zeros for their sources."""
        if self.spe is None:
            return None
        rows: Tensor = self.spe(batch.segment_numbers)
        return rows if batch.pairs is None else functional.pad(rows, (0, 0, 0, batch.windows.rows - rows.shape[0]))

    def forward(self, batch: Batch) -> ModelOutput:
        hidden = self.encoder(batch, self.segment_embeddings(batch))  # [T, h]
        output = self.head(hidden, batch)
        output = HeadOutput(output) if isinstance(output, Tensor) else output
        terms = {"span": boundary_loss(output.logits, batch.targets, batch.span_labels), **output.losses}  # each [B]
        kinds = None
        if self.verdict is not None:
            kinds = self.verdict(hidden.index_select(0, batch.targets.offsets[:-1]))  # from [CLS]
            terms["verdict"] = functional.cross_entropy(kinds.to(terms["span"].dtype), batch.kinds, reduction="none")
        sums = {name: (term * batch.weights).sum() for name, term in terms.items()}
        first, *rest = (total * output.weights.get(name, 1.0) for name, total in sums.items())
        losses = {"loss": sum(rest, first), **{f"loss_{name}": total.detach() for name, total in sums.items()}}
        return ModelOutput(output.logits, kinds, losses, output.details)
