"""Writes a model as an ONNX graph for one window."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mrc_ds.data.batches import Ragged
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.model import Model
from mrc_ds.modeling.onnx_model import GRAPH_FORMAT, graph_inputs, graph_outputs
from mrc_ds.ops import attention, pooling

_OPSET = 20  # the first with GELU as one operator


class _OneWindow(nn.Module):
    """From `graph_inputs` to `graph_outputs`."""

    def __init__(self, model: Model, sample: Window) -> None:
        super().__init__()
        self.model, self.sample = model, model.pack([sample])

    def forward(self, ids: Tensor, types: Tensor, segment_offsets: Tensor, segment_numbers: Tensor) -> list[Tensor]:
        tokens, segments = ids.shape[0], segment_offsets.shape[0] - 1
        window = Ragged(segment_offsets[-1] * torch.arange(2, dtype=torch.int32), torch.arange(tokens), tokens)
        batch = self.sample._replace(
            ids=ids,
            types=types,
            positions=torch.arange(tokens),
            windows=window,
            targets=window,
            segment_offsets=segment_offsets,
            segments=Ragged(segments * torch.arange(2, dtype=torch.int32), torch.arange(segments), segments),
            segment_numbers=segment_numbers,
            parts=None,  # these have the sample's length
            labels={},
        )
        output = self.model(batch)
        return [output.logits, *output.arrays.values()]


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *_: Ragged, scale: float, reach: int | None, causal: bool, **__: Any
) -> Tensor:
    """Of one run against one run, with no offsets to read."""
    logits = query.transpose(0, 1) @ key.permute(1, 2, 0) * scale  # [heads, queries, keys]
    if reach is not None or causal:
        places = torch.arange(query.shape[0])
        logits = logits.masked_fill(~attention.visible(places, places, reach, causal), -torch.inf)
    return (logits.softmax(-1) @ value.transpose(0, 1)).transpose(0, 1)


def _segment_mean(tokens: Tensor, offsets: Tensor) -> Tensor:
    rows = torch.arange(tokens.shape[0])
    inside = ((rows >= offsets[:-1, None]) & (rows < offsets[1:, None])).to(tokens.dtype)  # [S, T]
    return inside @ tokens / inside.sum(1, keepdim=True).clamp(min=1)


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter and the quantizer give advice that is meant for us, not for the user."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def write_graph(model: Model, sample: Window, path: Path) -> None:
    """A graph of over 2 GB gets its weights in a second file."""
    inputs = {name: torch.from_numpy(array) for name, array in graph_inputs(sample).items()}
    with (
        quiet(),
        patch.object(attention, "attention_twin", _attention),  # the usual ones loop over values that a graph lacks
        patch.object(pooling, "_forward", _segment_mean),
    ):
        program = torch.onnx.export(
            _OneWindow(model, sample).eval(),
            kwargs=inputs,
            dynamic_shapes={name: {0: torch.export.Dim.DYNAMIC} for name in inputs},
            output_names=graph_outputs(model.spec),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    version = GRAPH_FORMAT if model.spec.outputs else 2 if model.spec.tagger else 1  # the first that holds it
    facts = {"format_version": version, "max_length": model.encoder.max_length or 0}
    program.model.metadata_props.update({name: str(value) for name, value in facts.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # the Python stack of each, with this machine's paths
    program.save(path)
