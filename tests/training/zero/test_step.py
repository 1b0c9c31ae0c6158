"""What a step costs, counted and not timed: tensors, alignment, operators, waits for the device and graph breaks."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mrc_ds import Settings
from mrc_ds.data.batches import pack
from mrc_ds.modeling.fused import Fused
from mrc_ds.ops import attention
from mrc_ds.system import ranks
from mrc_ds.training.objective import Objective
from mrc_ds.training.zero.config import load_zero
from mrc_ds.training.zero.engine import Engine
from tests.support.card import state
from tests.support.files import logged
from tests.support.launching import on_card
from tests.support.models import model_from, random_window

WAITS = ("_local_scalar_dense", "nonzero", "equal", "masked_select")  # each makes the host wait for a GPU


class Operators(TorchDispatchMode):
    """Counts the operators that launch work. Views and allocations launch none."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and name not in ("_unsafe_view", "empty", "empty_like", "detach"):
            self.counts[name] += 1
        if name == "_efficient_attention_backward" and args[1].is_meta:  # torch's own rule for its shapes is broken
            return (*(torch.empty_like(part) for part in args[1:4]), None)
        return func(*args, **(kwargs or {}))


def batch_of(count, languages=(), length=20):
    rng = np.random.default_rng(0)
    return pack([random_window(rng, length + n, languages) for n in range(count)], languages)


def engine_for(model, **settings):
    ranks.join()
    settings = Settings(**{"precision": "fp32", **settings})
    return closing(Engine(Objective(model), load_zero(settings), settings, steps=10, passes=1))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Takes the GPU's path on tensors that have no data, so that reading any value fails."""
    monkeypatch.setattr(attention, "backend_for", lambda _d, _t, width: "flash" if width < 32 else "efficient")

    def move(model, batch):
        for module in model.modules():
            for name in {"dropout", "attended_dropout"} & set(vars(module)):
                setattr(module, name, 0.1)
        return model.to("meta", torch.float16).train(), batch.map(lambda tensor: tensor.to("meta"))

    return move


@pytest.mark.parametrize("zero", ["zero1", "zero2"])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_12_layer_esp_model_has_few_aligned_tensors(encoders, zero, precision):
    model = model_from(encoders("bert", num_hidden_layers=12), "esp", fused=True, yes_no=True)
    with engine_for(model, deepspeed=zero, precision=precision, weight_decay=0.01) as engine:
        engine.step([batch_of(2)], 2)
        assert len(list(model.parameters())) <= 36
        addresses = {
            slot.name: slot.of(parameter).data_ptr()
            for name, parameter in model.named_parameters()
            for slot in model.layout[name]
            if len(slot.shape) == 2
        }
    assert len(addresses) > 12 * 6
    assert not [name for name, address in addresses.items() if address % 16]


def test_only_matrices_decay(tiny):
    model = model_from(tiny, "esp", fused=True)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    with engine_for(model, weight_decay=0.5, learning_rate=0.1, warmup_ratio=0) as engine:
        batch = batch_of(2)
        engine.step([batch._replace(weights=batch.weights * 0)], 2)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.detach(), before[name] * (1 if name.endswith("vectors") else 0.95))


@pytest.mark.parametrize("head", ["span", "esp", "esp+xlrc"])
def test_forward_and_backward_read_no_value_and_do_not_grow_with_the_batch(tiny, as_on_a_gpu, head):
    languages, counts = ("en", "ja") * ("xlrc" in head), []
    for windows in (2, 24):
        model, batch = as_on_a_gpu(
            model_from(tiny, head, fused=True, languages=languages, yes_no=True), batch_of(windows, languages)
        )
        with Operators() as seen:
            Objective(model).losses(batch)["loss"].backward()
        counts.append(seen.counts)
    assert counts[0] == counts[1]
    assert not any(counts[0][name] for name in WAITS)


def test_a_layer_has_no_operator_to_spare(tiny, as_on_a_gpu):
    model, batch = as_on_a_gpu(model_from(tiny, fused=True), batch_of(3))
    hidden = torch.empty(batch.windows.rows, 32, dtype=torch.float16, device="meta", requires_grad=True)
    with Operators() as forward:
        output = model.encoder.layers[0](hidden, batch.windows)
    dropouts = {name: forward.counts.pop(name, 0) for name in ("bernoulli_", "div_", "mul", "native_dropout")}
    assert max(dropouts.values()) == 2  # one kernel each on a GPU
    assert forward.counts == {"addmm": 4, "_flash_attention_forward": 1, "add": 2, "native_layer_norm": 2, "gelu": 1}
    direction = torch.empty_like(output)
    with Operators() as backward:
        output.backward(direction)
    assert backward.counts.pop("mul", 0) + backward.counts.pop("native_dropout_backward", 0) == 2
    assert backward.counts == {
        "mm": 8,
        "sum": 4,  # the biases
        "_flash_attention_backward": 1,
        "add": 2,  # the residuals
        "native_layer_norm_backward": 2,
        "gelu_backward": 1,
        "stack": 1,  # query, key and value
        "cat": 2,  # the two parameters
    }


def waits_in_a_step(folder, precision):
    with engine_for(model_from(folder, "esp", fused=True), precision=precision) as engine:
        engine._engine.optimizer.loss_scale = 1.0  # so that no step is skipped
        for _ in range(2):  # the first also checks the kernels
            batch, before = batch_of(2).pinned(state.CARD), state.counts.copy()
            engine.step([batch], 2)
    return [(state.counts - before)[name] for name in ("waits", "DeepSpeed's waits")]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_waits_in_a_step_are_deepspeeds_and_do_not_grow_with_the_model(encoders, precision):
    few, many = (on_card(waits_in_a_step, encoders("bert", num_hidden_layers=n), precision) for n in (2, 12))
    assert few == many == [5, 5]


def test_a_whole_layer_compiles_with_no_graph_break(tiny, as_on_a_gpu):
    model, batch = as_on_a_gpu(model_from(tiny), batch_of(3))
    hidden = torch.empty(batch.windows.rows, 32, dtype=torch.float16, device="meta", requires_grad=True)
    layer = torch.compile(model.encoder.layers[0], fullgraph=True, backend="eager")
    assert layer(hidden, batch.windows).shape == hidden.shape


def test_compiled_layers_train_the_same_with_one_graph_for_all_lengths(trained):
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = trained(dropout=0, torch_compile=True)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
    assert logged(compiled) == pytest.approx(logged(trained(dropout=0)), abs=1e-4)


def test_a_sharded_layer_saves_no_view_of_its_weights():
    """Else ZeRO-3 could not free a layer between forward and backward."""
    plain = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
    inputs = torch.randn(3, 8, requires_grad=True)
    (wanted,) = torch.autograd.grad(plain(inputs).sin().sum(), inputs)
    layer = Fused(plain)
    layer.sharded = True
    loss = layer(inputs).sin().sum()
    for parameter in layer.parameters():  # as ZeRO-3 does: the old storage goes, and a new one is gathered
        old, parameter.data = parameter.data, parameter.data.clone()
        old.fill_(torch.nan)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs)[0], wanted)
