import pytest
import torch

from mrc_ds.data.batches import Ragged
from mrc_ds.ops import attention as module
from mrc_ds.ops.attention import attention, attention_twin
from mrc_ds.ops.dropout import dropout

QUERIES, KEYS = [5, 130, 1, 64], [9, 3, 70, 64]


def inputs(heads, width, dtype, device):
    torch.manual_seed(0)
    parts = [
        torch.randn(sum(rows), heads, width, dtype=dtype, device=device, requires_grad=True)
        for rows in (QUERIES, KEYS, KEYS)
    ]
    runs = [Ragged.of(rows) for rows in (QUERIES, KEYS)]
    return parts, [run._replace(offsets=run.offsets.to(device)) for run in runs]


@pytest.mark.parametrize("chance", [0.1, 0.5])
def test_dropout_has_its_rate_keeps_the_mean_and_follows_the_seed(chance):
    torch.manual_seed(0)
    dropped = dropout(torch.ones(999, 1001), chance)
    assert (dropped == 0).float().mean().item() == pytest.approx(chance, abs=2e-3)
    assert dropped.mean().item() == pytest.approx(1, abs=4e-3)
    neighbours = (dropped.flatten()[1:] == 0) & (dropped.flatten()[:-1] == 0)  # cut from one draw, yet independent
    assert neighbours.float().mean().item() == pytest.approx(chance**2, abs=2e-3)
    torch.manual_seed(0)
    assert torch.equal(dropout(torch.ones(999, 1001), chance), dropped)


def test_attention_dropout_is_unbiased():
    parts, runs = inputs(2, 8, torch.float32, "cpu")
    exact = attention_twin(*parts, *runs, scale=0.3)
    with torch.no_grad():
        draws = torch.stack([attention_twin(*parts, *runs, scale=0.3, dropout=0.2) for _ in range(400)])
    assert (draws[0] - exact).abs().max() > 0.2
    assert (draws.mean(0) - exact).abs().mean() < 0.02


def test_the_padded_form_for_dropout_on_older_cards_equals_the_twin(monkeypatch):
    monkeypatch.setattr(module, "backend_for", lambda *_: "efficient")
    parts, runs = inputs(2, 8, torch.float64, "cpu")
    outputs = attention(*parts, *runs, scale=0.3, dropout=1e-12), attention_twin(*parts, *runs, scale=0.3)
    torch.testing.assert_close(*((output, *torch.autograd.grad(output.sin().sum(), parts)) for output in outputs))


@pytest.mark.parametrize(("backend", "heads", "width"), [("flash", 12, 64), ("flash", 2, 12), ("efficient", 1, 768)])
def test_the_gpu_calls_fit_torchs_operators(monkeypatch, backend, heads, width):
    """On tensors without data, torch still checks the arguments and works out the shapes."""
    monkeypatch.setattr(module, "backend_for", lambda *_: backend)
    parts, runs = inputs(heads, width, torch.float16, "meta")
    output = attention(*parts, *runs, scale=1.0, dropout=0.1 * (backend == "flash"))
    assert output.shape == parts[0].shape
    assert output.requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "width"), [(12, 64), (2, 12), (1, 768), (1, 1024)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 4e-2), (torch.float32, 2e-3)])
def test_fused_attention_equals_its_twin(dtype, tolerance, heads, width):
    parts, runs = inputs(heads, width, dtype, "cuda")
    found, wanted = (form(*parts, *runs, scale=width**-0.5) for form in (attention, attention_twin))
    direction = torch.randn_like(found)
    found, wanted = ((output, *torch.autograd.grad(output, parts, direction)) for output in (found, wanted))
    torch.testing.assert_close(found, wanted, atol=4 * tolerance, rtol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_fused_dropout_uses_one_mask_forward_and_backward(dtype):
    parts, runs = inputs(2, 64, dtype, "cuda")
    output = attention(*parts, *runs, scale=0.125, dropout=0.3)
    (grad,) = torch.autograd.grad(output, parts[2], output.detach())
    # The output is linear in the values, so these agree only if both directions dropped the same weights.
    assert (grad.float() * parts[2]).sum().item() == pytest.approx(output.float().square().sum().item(), rel=1e-2)
