"""Gives the linear layers of an ONNX graph int8 weights. Their inputs become 8-bit numbers as the model runs.

The runtime gives a layer's whole input one range, and in a trained encoder two things stretch it, which leaves most
numbers a handful of values. Each is undone by a change that would make no difference in fp32:

- A few tokens, often separators and full stops, are up to thirty times the others. Such a layer divides each token by
  its own largest value, and multiplies its output by that again.
- After a layer norm, a few channels are large in every token. They are divided down, and their weights multiplied up,
  as in SmoothQuant (Xiao et al., 2023).
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array
from onnxruntime.quantization import quantize_dynamic

from mrc_ds.answering.export.onnx_graph import quiet
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.onnx_model import graph_inputs, open_session

_LAST_AXIS, _LEAST_SCALE = "per_token.axis", "per_token.least_scale"


class Profile(NamedTuple):
    """What the linear layers' inputs look like."""

    stretches: dict[str, float]  # by the name of a layer's output: the range of its whole input over a usual token's
    divisors: dict[str, np.ndarray]  # by the name of a weight that follows a layer norm: one for each input channel


def profile(source: Path, windows: Sequence[Window]) -> Profile:
    model = onnx.load(source, load_external_data=False)
    layers = _linear_layers(model.graph)
    normed = {node.output[0] for node in model.graph.node if node.op_type == "LayerNormalization"}
    names = list(dict.fromkeys(layer.input[0] for layer in layers))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    watched = source.with_name("watched.onnx")  # beside any file that holds the weights
    onnx.save(model, watched)
    session = open_session(watched)
    watched.unlink()
    stretches: dict[str, list[float]] = {}
    squares: dict[str, np.ndarray] = {}  # by weight, as ALBERT's layers share theirs
    for window in windows:
        given = graph_inputs(window)
        values = session.run(names, {item.name: given[item.name] for item in session.get_inputs()})
        for layer in layers:
            name, weight = layer.input[:2]
            tokens = values[names.index(name)]
            tokens = tokens.reshape(-1, tokens.shape[-1])
            stretch = np.ptp(tokens) / max(np.median(np.ptp(tokens, axis=1)), 1e-12)
            stretches.setdefault(layer.output[0], []).append(stretch)
            if name in normed:
                squares[weight] = squares.get(weight, 1e-12) + np.square(tokens).sum(axis=0)
    # The root of a channel's size, so that the input and the weights bear half of it each.
    divisors = {weight: np.maximum(sums / np.median(sums), 1) ** 0.25 for weight, sums in squares.items()}
    return Profile({layer: float(np.mean(own)) for layer, own in stretches.items()}, divisors)


def quantize(source: Path, target: Path, per_token: Collection[str], divisors: Mapping[str, np.ndarray]) -> None:
    """`per_token` names the layers that scale each token apart. The names and `divisors` come from `profile`."""
    model = onnx.load(source)
    graph = model.graph
    del graph.value_info[:]  # the quantizer transposes weights, and would then trip over their old shapes
    _even_out_channels(graph, divisors)
    nodes = [new for old in graph.node for new in (_scaled_per_token(old) if old.output[0] in per_token else [old])]
    del graph.node[:]
    graph.node.extend(nodes)
    if per_token:
        graph.initializer.append(from_array(np.array([-1], np.int64), _LAST_AXIS))
        graph.initializer.append(from_array(np.array(1e-12, np.float32), _LEAST_SCALE))
    with quiet():
        quantize_dynamic(
            model,
            target,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # else the sums overflow on a processor without VNNI
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            use_external_data_format=any(source.parent.glob(f"{source.name}.data")),
        )


def _linear_layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    weights = {tensor.name for tensor in graph.initializer}
    return [node for node in graph.node if node.op_type in ("Gemm", "MatMul") and node.input[1] in weights]


def _even_out_channels(graph: onnx.GraphProto, divisors: Mapping[str, np.ndarray]) -> None:
    """x W as (x / d) (d W)."""
    weights, nodes = {tensor.name: tensor for tensor in graph.initializer}, []
    transposed = {}
    for node in graph.node:
        if node.op_type in ("Gemm", "MatMul") and (weight := node.input[1]) in divisors:
            transposed[weight] = any(item.name == "transB" and item.i for item in node.attribute)
            nodes.append(make_node("Mul", [node.input[0], f"{weight}.factors"], [f"{node.output[0]}.smooth"]))
            node.input[0] = nodes[-1].output[0]
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    for weight, own in divisors.items():
        larger = to_array(weights[weight]) * (own if transposed[weight] else own[:, None])
        weights[weight].CopyFrom(from_array(larger.astype(np.float32), weight))
        graph.initializer.append(from_array((1 / own).astype(np.float32), f"{weight}.factors"))


def _scaled_per_token(layer: onnx.NodeProto) -> list[onnx.NodeProto]:
    """x W + b as (x / s) W s + b, where s is each token's largest absolute value."""
    (tokens, weight, *bias), result = layer.input, layer.output[0]
    high, low, negated, scale, even, product, restored = (
        f"{result}.{step}" for step in ("high", "low", "negated", "scale", "even", "product", "restored")
    )
    inner = make_node(layer.op_type, [even, weight], [product], layer.name)
    inner.attribute.extend(layer.attribute)
    return [
        make_node("ReduceMax", [tokens, _LAST_AXIS], [high]),  # Abs would make a copy of the whole input.
        make_node("ReduceMin", [tokens, _LAST_AXIS], [low]),
        make_node("Neg", [low], [negated]),
        make_node("Max", [high, negated, _LEAST_SCALE], [scale]),
        make_node("Div", [tokens, scale], [even]),
        inner,
        make_node("Mul", [product, scale], [restored]),
        make_node("Add", [restored, *bias], [result]) if bias else make_node("Identity", [restored], [result]),
    ]
