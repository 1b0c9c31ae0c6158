"""A model: an encoder, a head, and the losses of each window. It knows nothing of ZeRO."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from mrc_ds.data.batches import Batch, pack
from mrc_ds.data.windows.windower import Window
from mrc_ds.encoders.contract import Encoder
from mrc_ds.heads.contract import HeadConfig, HeadOutput
from mrc_ds.heads.lookup import head_class
from mrc_ds.modeling.fused import Fused, Slot, layout_of
from mrc_ds.outputs.lookup import outputs_of
from mrc_ds.outputs.span import span_loss
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.system.errors import UserError


class ModelOutput(NamedTuple):
    logits: Tensor  # [Tt, 2]
    arrays: dict[str, Tensor]  # of the further outputs, by name
    terms: dict[str, Tensor]  # of the loss, each [B]
    weights: Mapping[str, float]  # of the terms. One that is left out is 1
    details: Mapping[str, Tensor]
    hidden: Tensor  # H: [T, h]
    middle: Tensor | None = None  # [T, h]


def _first_of(config: Any, names: str, default: float) -> Any:
    return next((getattr(config, name) for name in names.split() if getattr(config, name, None) is not None), default)


class Model(nn.Module):
    def __init__(
        self,
        encoder: Encoder,
        config: Any,
        spec: ModelSpec,
        fused: bool,
        changes: Sequence[Callable[["Model"], None]] = (),
    ) -> None:
        """`config` is the encoder's. With `fused`, weights are gathered into few parameters, for training.

        Before that, each of `changes` may add or wrap modules, or freeze weights.
        """
        super().__init__()
        self.spec = spec
        head_config = HeadConfig(
            width=encoder.width,
            heads=_first_of(config, "num_attention_heads", 1),
            dropout=_first_of(config, "hidden_dropout_prob dropout mlp_dropout", 0.0),
            attention_dropout=_first_of(config, "attention_probs_dropout_prob attention_dropout", 0.0),
            norm_eps=_first_of(config, "layer_norm_eps norm_eps", 1e-12),
            init_std=_first_of(config, "initializer_range", 0.02),
            settings=spec.head,
            languages=spec.languages,
            embedding_width=encoder.embedding_width,
            max_segments=spec.windows.max_segments,
        )
        self.encoder = encoder
        self.head_class = head_class(spec.head.head)
        added = self.head_class.added_embeddings(head_config)
        self._added_embeddings = tuple(added)
        for name, module in added.items():
            self.add_module(name, module)
        self.head: nn.Module = self.head_class(head_config)
        self.outputs = outputs_of(spec)
        for output in self.outputs:
            self.add_module(output.layer_name, output.layer(head_config))
        names = {parameter: name for name, parameter in self.named_parameters()}
        for change in changes:
            change(self)
        if gone := [names[weight] for weight in names.keys() - set(self.parameters())]:
            raise UserError(
                f"A technique has replaced or removed {min(gone)}, which a saved model needs. Wrap it instead."
            )
        # A weight keeps its stored name wherever a change has moved it. An added one has no earlier name.
        self._earlier_names = {name: names[weight] for name, weight in self.named_parameters() if weight in names}
        self.added_weights = {name for name, weight in self.named_parameters() if weight not in names}
        if fused:
            fuse = partial(Fused, apart={weight for weight in self.parameters() if weight not in names})
            self.encoder.fuse(fuse)
            if self.head_class.fuses_weights:
                self.head = fuse(self.head)
        # For each parameter, where its weights lie, under their stored names. Taken now, before ZeRO-3 hides shapes.
        self.layout = {
            name: [part for slot in slots for part in self._as_stored(slot)] for name, slots in layout_of(self).items()
        }

    def stored_names(self, name: str) -> list[str]:
        """The encoder's weights have their transformers names, so `AutoModel` loads them from our folders too."""
        if name in self.added_weights:
            return [name]
        name = self._earlier_names.get(name, name)
        return self.encoder.stored_names(name.removeprefix("encoder.")) if name.startswith("encoder.") else [name]

    def _as_stored(self, slot: Slot) -> list[Slot]:
        names = self.stored_names(slot.name)
        shape = (slot.shape[0] // len(names), *slot.shape[1:]) if len(names) > 1 else slot.shape
        return [Slot(name, slot.offset + i * slot.size // len(names), shape) for i, name in enumerate(names)]

    def pack(self, windows: Sequence[Window]) -> Batch:
        """A translation that is both answered and read as a source is encoded once, if its input is the same."""
        batch = pack(windows, self.spec.languages, share_translations=not self._added_embeddings)
        for output in self.outputs:
            batch = output.pack(batch, windows)
        return batch

    def added_embeddings(self, batch: Batch) -> Tensor | None:
        """What the head adds to the word embeddings of the target windows, and zeros for their sources."""
        if not self._added_embeddings:
            return None
        first, *rest = (self.get_submodule(name)(batch) for name in self._added_embeddings)
        rows: Tensor = sum(rest, first)
        return rows if batch.pairs is None else functional.pad(rows, (0, 0, 0, batch.windows.rows - rows.shape[0]))

    def forward(self, batch: Batch, with_middle: bool = False) -> ModelOutput:
        added = self.added_embeddings(batch)
        if batch.push is not None:
            push = batch.push.to(next(self.parameters()).dtype)
            added = push if added is None else added + push
        hidden, middle = self.encoder(batch, added, with_middle)  # [T, h]
        output = self.head(hidden, batch)
        output = HeadOutput(output) if isinstance(output, Tensor) else output
        terms = {"span": span_loss(output.logits, batch), **output.losses}  # each [B]
        arrays = {}
        for own in self.outputs:
            target = hidden if batch.pairs is None else hidden[: batch.targets.rows]
            arrays[own.name] = own.forward(self.get_submodule(own.layer_name), target, batch)
            if own.loss_name in terms:
                raise UserError(f"The head has a loss called {own.loss_name}. Give that output another name.")
            if batch.labels:
                terms[own.loss_name] = own.loss(arrays[own.name], batch)
        return ModelOutput(output.logits, arrays, terms, output.weights, output.details, hidden, middle)
