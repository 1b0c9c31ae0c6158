"""What an encoder says of itself. The rest of the package asks nothing else of it."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from mrc_ds.data.batches import Batch


class Encoded(NamedTuple):
    hidden: Tensor  # H: [T, h]
    middle: Tensor | None = None  # [T, h]: the layer that aligns words across languages, if it was asked for


def middle_layer(config: Any) -> int:
    """Layer 8 of 12, counting from 1. Layers 6 and below align much worse than 7 and 8."""
    return max(round(2 * int(config.num_hidden_layers) / 3), 1)


class Encoder(nn.Module):
    """`Encoder(config, trust_remote_code)` takes the configuration of transformers."""

    packed: ClassVar[bool]  # it reads no padding, has fixed shapes, and can be compiled
    width: int  # h
    embedding_width: int
    heads: int  # of attention, in a packed encoder
    head_width: int
    max_length: int | None  # its longest input
    stored_prefix: str  # before the names of its weights, where they are stored with a task's head

    @classmethod
    def accepts(cls, config: Any) -> bool:
        raise NotImplementedError

    def forward(self, batch: Batch, extra: Tensor | None = None, with_middle: bool = False) -> Encoded:
        """`extra` is added to the word embeddings."""
        raise NotImplementedError

    def middle(self, batch: Batch) -> Tensor:
        """The middle layer alone."""
        found: Tensor = self(batch, None, True).middle
        return found

    def stored_names(self, name: str) -> list[str]:
        """The weights of the transformers model whose rows, one after another, make this weight."""
        raise NotImplementedError

    def fuse(self, fused: Callable[[nn.Module], nn.Module]) -> None:
        """Wraps in `fused` each part whose weights should become two parameters."""

    def prepare_to_answer(self) -> None:
        """Called on a model that will only answer, outside any training run."""

    def checkpoint_layers(self) -> None:
        """Recomputes activations in the backward pass. The parts that are fused do so by themselves."""

    def compile_layers(self) -> None:
        """Applies `torch.compile` where it pays."""

    def last_attention(self, batch: Batch, extra: Tensor | None) -> Tensor | None:
        """[queries, keys] of the first window, as a mean over the heads. None where the weights are never formed."""
        return None


class RowWise(nn.Module):
    """A part of a layer that sees only rows of tokens, so that one compiled graph serves every layer and length."""

    compiled = False

    def __call__(self, *rows: Tensor) -> Any:
        for tensor in rows if self.compiled else ():
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return super().__call__(*rows)


class PackedEncoder(Encoder):
    """A family gives these modules, their stored names, and the configurations that it accepts."""

    packed = True
    words: nn.Embedding
    embeddings: nn.Module  # (word rows, batch) to [T, h]
    layers: nn.ModuleList  # each (hidden, batch.windows, *layer_inputs) to [T, h]
    final: nn.Module

    def __init__(self, config: Any, trust_remote_code: bool = False) -> None:
        super().__init__()
        self.width, self.middle_layer = config.hidden_size, middle_layer(config)
        self.heads = config.num_attention_heads
        self.head_width = self.width // self.heads

    def layer_inputs(self, batch: Batch) -> list[tuple[Tensor, ...]]:
        """What else each layer is given."""
        return [()] * len(self.layers)

    def _states(self, batch: Batch, extra: Tensor | None) -> Iterator[Tensor]:
        words = self.words(batch.ids)
        hidden = self.embeddings(words if extra is None else words + extra, batch)
        for layer, inputs in zip(self.layers, self.layer_inputs(batch), strict=True):
            hidden = layer(hidden, batch.windows, *inputs)
            yield hidden

    def forward(self, batch: Batch, extra: Tensor | None = None, with_middle: bool = False) -> Encoded:
        middle = None
        for number, hidden in enumerate(self._states(batch, extra), 1):
            if with_middle and number == self.middle_layer:
                middle = hidden
        return Encoded(self.final(hidden), middle)

    def middle(self, batch: Batch) -> Tensor:
        return next(islice(self._states(batch, None), self.middle_layer - 1, None))

    def fuse(self, fused: Callable[[nn.Module], nn.Module]) -> None:
        self.embeddings = fused(self.embeddings)
        self.layers = nn.ModuleList(map(fused, self.layers))

    def compile_layers(self) -> None:
        for module in self.modules():
            if isinstance(module, RowWise):
                module.compile(fullgraph=True)
                module.compiled = True
