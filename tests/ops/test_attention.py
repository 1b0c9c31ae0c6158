from functools import cache
from itertools import product

import pytest
import torch

from mrc_ds.ops import attention as module
from mrc_ds.ops import checks
from mrc_ds.ops.attention import attention, attention_twin
from mrc_ds.ops.checks import QUERIES, attention_inputs
from mrc_ds.ops.dropout import dropout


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
    parts, runs = attention_inputs(2, 8, torch.float32, "cpu")
    exact = attention_twin(*parts, *runs, scale=0.3)
    with torch.no_grad():
        draws = torch.stack([attention_twin(*parts, *runs, scale=0.3, dropout=0.2) for _ in range(400)])
    assert (draws[0] - exact).abs().max() > 0.2
    assert (draws.mean(0) - exact).abs().mean() < 0.02


def literal_local(query, key, value, reach):
    """Each token by itself, from the keys at most `reach` away in its own run."""
    rows = []
    for queries, keys, values in zip(*(part.split(QUERIES) for part in (query, key, value)), strict=True):
        for place, own in enumerate(queries):
            near = slice(max(place - reach, 0), place + reach + 1)
            weights = (0.3 * torch.einsum("hd,khd->hk", own, keys[near])).softmax(1)
            rows.append(torch.einsum("hk,khd->hd", weights, values[near]))
    return torch.stack(rows)


@pytest.mark.parametrize("reach", [0, 3, 63, 64, 150, 1000])
def test_local_attention_reads_only_what_is_in_reach(monkeypatch, reach):
    parts, runs = attention_inputs(2, 8, torch.float64, "cpu", QUERIES)

    def with_gradients(output):
        return output, *torch.autograd.grad(output.sin().sum(), parts)

    wanted = with_gradients(literal_local(*parts, reach))
    backends = ["twin", "padded"] + ["efficient"] * (reach < max(QUERIES))  # past that, the card's kernel would run
    for backend, chance in product(backends, (0, 1e-12)):
        monkeypatch.setattr(module, "backend_for", lambda *_, backend=backend: backend)
        found = attention(*parts, *runs, scale=0.3, reach=reach, dropout=chance)
        torch.testing.assert_close(with_gradients(found), wanted)


def test_the_padded_form_for_dropout_on_older_cards_equals_the_twin(monkeypatch):
    monkeypatch.setattr(module, "backend_for", lambda *_: "efficient")
    parts, runs = attention_inputs(2, 8, torch.float64, "cpu")
    outputs = attention(*parts, *runs, scale=0.3, dropout=1e-12), attention_twin(*parts, *runs, scale=0.3)
    torch.testing.assert_close(*((output, *torch.autograd.grad(output.sin().sum(), parts)) for output in outputs))


@pytest.mark.parametrize(("backend", "heads", "width"), [("flash", 12, 64), ("flash", 2, 12), ("efficient", 1, 768)])
def test_the_gpu_calls_fit_torchs_operators(monkeypatch, backend, heads, width):
    """On tensors without data, torch still checks the arguments and works out the shapes."""
    monkeypatch.setattr(module, "backend_for", lambda *_: backend)
    parts, runs = attention_inputs(heads, width, torch.float16, "meta")
    output = attention(*parts, *runs, scale=1.0, dropout=0.1 * (backend == "flash"))
    assert output.shape == parts[0].shape
    assert output.requires_grad


def test_the_efficient_kernel_is_given_no_longest_run_above_its_rows(monkeypatch):
    """Only the backward pass on a card checks this, with "Invalid max_seqlen_k"."""
    monkeypatch.setattr(module, "backend_for", lambda *_: "efficient")
    efficient, given = torch.ops.aten._efficient_attention_forward, []
    monkeypatch.setattr(torch.ops.aten, efficient.__name__, lambda *a, **k: given.append(a[6:8]) or efficient(*a, **k))
    for longest in (None, 310, checks.LONGEST_IN_A_BUCKET):
        parts, runs = attention_inputs(1, 768, torch.float16, "meta", longest=longest)
        attention(*parts, *runs, scale=1.0)
    assert given == [(300, 70), (310, 146), (370, 146)]  # there are 370 queries and 146 keys


def test_the_flash_kernel_is_given_the_reach_on_both_sides(monkeypatch):
    monkeypatch.setattr(module, "backend_for", lambda *_: "flash")
    parts, runs = attention_inputs(2, 64, torch.float16, "meta", QUERIES)
    flash, given = torch.ops.aten._flash_attention_forward, {}
    monkeypatch.setattr(torch.ops.aten, flash.__name__, lambda *a, **named: given.update(named) or flash(*a, **named))
    assert attention(*parts, *runs, scale=1.0, reach=64).shape == parts[0].shape
    assert given == {"scale": 1.0, "window_size_left": 64, "window_size_right": 64}


def test_a_kernel_that_fails_its_first_use_gives_way_to_the_padded_form(monkeypatch, caplog):
    monkeypatch.setattr(module, "kernel_for", lambda *_: "flash")  # which a CPU does not have
    monkeypatch.setattr(module, "why_not_fused", cache(module.why_not_fused.__wrapped__))
    for reach in (None, 64):
        checks.attention_equals_twin(torch.device("cpu"), torch.float32, 2, 16, reach)
    assert caplog.text.count("The flash attention kernel cannot be used (NotImplementedError") == 1


def test_the_checks_notice_a_reach_that_is_off_by_one_and_a_second_dropout_mask(monkeypatch):
    cpu = torch.device("cpu")
    monkeypatch.setattr(checks, "attention", lambda *a, reach, **k: attention_twin(*a, reach=reach - 1, **k))
    with pytest.raises(AssertionError, match="the output is off"):
        checks.attention_equals_twin(cpu, torch.bfloat16, 12, 64, 64)

    def redrawn(*arguments, **named):
        first, second = (attention_twin(*arguments, **named) for _ in range(2))
        return first.detach() + second - second.detach()

    monkeypatch.setattr(checks, "attention", redrawn)
    with pytest.raises(AssertionError, match="other masks backward"):
        checks.attention_dropout(cpu, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "width", "reach", "causal"),
    [(*case, False) for case in checks.ATTENTION_CASES] + [(*case, True) for case in checks.CAUSAL_CASES],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_fused_attention_equals_its_twin(dtype, heads, width, reach, causal):
    card = torch.device("cuda", 0)
    if module.kernel_for(card, dtype, width) is None:
        pytest.skip("this card only emulates bf16")
    assert module.why_not_fused(card, dtype, width) is None
    for longest in (None, checks.LONGEST_IN_A_BUCKET):
        checks.attention_equals_twin(card, dtype, heads, width, reach, longest, causal)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_fused_dropout_uses_one_mask_forward_and_backward(dtype):
    checks.attention_dropout(torch.device("cuda", 0), dtype)


@pytest.mark.parametrize("reach", [None, 3, 150])
def test_causal_attention_with_shared_keys_reads_nothing_ahead(monkeypatch, reach):
    (query, *shared), runs = attention_inputs(4, 8, torch.float64, "cpu", QUERIES)
    key, value = (part[:, :2] for part in shared)
    run_of, places = torch.arange(len(QUERIES)).repeat_interleave(torch.tensor(QUERIES)), torch.arange(sum(QUERIES))
    behind = places[:, None] - places
    seen = (run_of[:, None] == run_of) & (behind >= 0) & (behind <= (reach or len(places)))
    heads_first = (part.transpose(0, 1)[None] for part in (query, key, value))
    wanted = torch.nn.functional.scaled_dot_product_attention(*heads_first, seen, scale=0.3, enable_gqa=True)
    for backend, chance in product(("twin", "padded"), (0, 1e-12)):
        monkeypatch.setattr(module, "backend_for", lambda *_, backend=backend: backend)
        found = attention(query, key, value, *runs, scale=0.3, reach=reach, dropout=chance, causal=True)
        torch.testing.assert_close(found, wanted[0].transpose(0, 1))


@pytest.mark.parametrize(("backend", "place", "wanted"), [("flash", 8, True), ("efficient", 9, 1)])
def test_the_kernels_are_told_of_a_causal_mask(monkeypatch, backend, place, wanted):
    monkeypatch.setattr(module, "backend_for", lambda *_: backend)
    parts, runs = attention_inputs(2, 64, torch.float16, "meta", QUERIES)
    kernel, given = getattr(torch.ops.aten, f"_{backend}_attention_forward"), []
    assert kernel.default._schema.arguments[place].name in ("is_causal", "custom_mask_type")
    monkeypatch.setattr(torch.ops.aten, kernel.__name__, lambda *a, **k: given.append(a[place]) or kernel(*a, **k))
    attention(*parts, *runs, scale=1.0, causal=True)
    assert given == [wanted]
