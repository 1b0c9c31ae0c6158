"""Gives the linear layers of an ONNX graph int8 weights. Their inputs become 8-bit numbers as the model runs.

The runtime gives a layer's whole input one range. In a trained encoder a few tokens, often separators and full stops,
stretch that range up to thirtyfold, which leaves the others a handful of values. So such a layer first divides each
token by its own largest value, and multiplies its output by that again.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array
from onnxruntime.quantization import quantize_dynamic

from mrc_ds.answering.export.onnx_graph import quiet
from mrc_ds.answering.export.onnx_model import graph_inputs, open_session
from mrc_ds.data.windows.windower import Window

_LAST_AXIS, _LEAST_SCALE = "per_token.axis", "per_token.least_scale"


def stretches(source: Path, windows: Sequence[Window]) -> dict[str, float]:
    """For each linear layer, by its output's name: the range of its whole input over that of a usual token."""
    model = onnx.load(source, load_external_data=False)
    inputs = {node.output[0]: node.input[0] for node in _linear_layers(model.graph)}
    names = list(dict.fromkeys(inputs.values()))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    watched = source.with_name("watched.onnx")  # beside any file that holds the weights
    onnx.save(model, watched)
    session, found = open_session(watched), []
    watched.unlink()
    for window in windows:
        given = graph_inputs(window)
        values = session.run(names, {item.name: given[item.name] for item in session.get_inputs()})
        found.append([np.ptp(value) / max(np.median(np.ptp(value, axis=-1)), 1e-12) for value in values])
    means = dict(zip(names, np.mean(found, axis=0).tolist(), strict=True))
    return {layer: means[name] for layer, name in inputs.items()}


def quantize(source: Path, target: Path, per_token: Collection[str]) -> None:
    """`per_token` names the layers that scale each token apart, as `stretches` does."""
    model = onnx.load(source)
    graph = model.graph
    del graph.value_info[:]  # the quantizer transposes weights, and would then trip over their old shapes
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
