"""Holds each fast operator to its twin on a device. A check that fails raises AssertionError."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.testing import assert_close

from mrc_ds.data.batches import Ragged
from mrc_ds.ops import pooling
from mrc_ds.ops.attention import attention, attention_twin

QUERIES, KEYS = (5, 300, 1, 64), (9, 3, 70, 64)
LONGEST_IN_A_BUCKET = 512  # a graph's bucket gives a limit for its runs, which may be more than all its rows
# Heads, their width, and the reach: an encoder's, an odd width, XLRC's at two widths, and ModernBERT's local layers.
ATTENTION_CASES = [(12, 64, None), (2, 12, None), (1, 768, None), (1, 1024, None), (12, 64, 64), (2, 12, 3)]
# The same for a decoder that stays causal: SmolLM2's, a 7B model's, and a sliding window.
CAUSAL_CASES = [(9, 64, None), (4, 128, None), (4, 128, 64)]
_TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 4e-2, torch.float32: 2e-3}
# Empty segments first, between and last; one very long; rows before and after all segments.
OFFSETS, ROWS = (3, 3, 4, 19, 19, 36, 1500, 1502, 1502), 1507
POOLING_CASES = [(8, 0), (264, 0), (33, 0), (1, 0), (64, 1)]  # the width, and a shift that makes the address odd


def attention_inputs(
    heads: int,
    width: int,
    dtype: torch.dtype,
    device: torch.device | str,
    keys: Sequence[int] = KEYS,
    longest: int | None = None,
) -> tuple[list[Tensor], list[Ragged]]:
    generator = torch.Generator().manual_seed(0)
    parts = [torch.randn(sum(rows), heads, width, generator=generator) for rows in (QUERIES, keys, keys)]
    runs = [Ragged.of(rows, longest) for rows in (QUERIES, keys)]
    return (
        [part.to(device, dtype).requires_grad_() for part in parts],
        [own._replace(offsets=own.offsets.to(device), slots=own.slots.to(device)) for own in runs],
    )


def attention_equals_twin(
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    width: int,
    reach: int | None,
    longest: int | None = None,
    causal: bool = False,
) -> None:
    key_runs = KEYS if reach is None and not causal else QUERIES
    parts, (queries, keys) = attention_inputs(heads, width, dtype, device, key_runs, longest)
    query, key, value = parts
    direction = torch.randn(query.shape, generator=torch.Generator().manual_seed(1)).to(query)
    outputs = [
        form(query, key, value, queries, keys, scale=width**-0.5, reach=reach, causal=causal)
        for form in (attention, attention_twin)
    ]
    found, wanted = ((output, *torch.autograd.grad(output, parts, direction)) for output in outputs)
    names = "the output", "the queries' gradient", "the keys' gradient", "the values' gradient"
    for name, fast, plain in zip(names, found, wanted, strict=True):
        for part in zip(*(tensor.float().chunk(16) for tensor in (fast, plain)), strict=True):  # so few rows count too
            error = float(((part[0] - part[1]).norm() / (part[1].norm() + plain.float().norm() / 16)).detach())
            if not error <= _TOLERANCES[dtype]:
                raise AssertionError(f"with {heads} heads of width {width}, {name} is off by {error:.2g} of its norm")


def attention_dropout(device: torch.device, dtype: torch.dtype) -> None:
    """The output is linear in the values, so its square follows from their gradient if both dropped the same."""
    for reach in (None, 64):
        (query, key, value), (queries, keys) = attention_inputs(2, 64, dtype, device, QUERIES)
        output = attention(query, key, value, queries, keys, scale=0.125, dropout=0.3, reach=reach)
        (gradient,) = torch.autograd.grad(output, value, output.detach())
        found, wanted = (gradient.float() * value).sum(), output.float().square().sum()
        assert_close(found, wanted, atol=0, rtol=2e-2, msg="dropout draws other masks backward than forward")
        whole = attention_twin(query, key, value, queries, keys, scale=0.125, reach=reach).float()
        if not 0.2 < (output - whole).norm() / whole.norm() < 1:  # by theory about 0.6
            raise AssertionError("dropout does not drop the share that it is given")


def pooling_equals_twin(device: torch.device, dtype: torch.dtype, width: int, shift: int) -> None:
    offsets = torch.tensor(OFFSETS, dtype=torch.int32, device=device)
    noise = torch.randn(ROWS * width + shift, generator=torch.Generator().manual_seed(0))
    tokens = (100 + noise).to(device, dtype)[shift:].view(ROWS, width)  # around 100, a sum in fp16 would overflow
    means = pooling.run_kernel("forward", tokens, offsets, len(OFFSETS) - 1)
    assert_close(means, pooling.forward_twin(tokens.double(), offsets).to(dtype))
    assert_close(means, pooling.run_kernel("forward", tokens, offsets, len(OFFSETS) - 1), atol=0, rtol=0)
    gradients = noise[: means.numel()].to(device, dtype).view_as(means)
    wanted = pooling.backward_twin(gradients, offsets, ROWS)
    assert_close(pooling.run_kernel("backward", gradients, offsets, ROWS), wanted, atol=0, rtol=0)


def pooling_replays(device: torch.device) -> None:
    """The operator launches on the current stream, or a graph would not hold it."""
    if reason := pooling.why_no_kernels(device):
        raise AssertionError(reason)
    tokens = torch.randn(ROWS, 768, device=device).half()
    offsets, graph = torch.tensor(OFFSETS, dtype=torch.int32, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        means = pooling.segment_mean(tokens, offsets)
    tokens.normal_()
    graph.replay()
    assert_close(means, pooling.forward_twin(tokens, offsets))


def pooling_past_32_bits(device: torch.device) -> None:
    rows = 2**31 // 1023 + 64
    tokens = torch.zeros(rows, 1023, dtype=torch.float16, device=device)
    tokens[-8:] = 3
    offsets = torch.tensor([rows - 16, rows - 8, rows], dtype=torch.int32, device=device)
    means = pooling.run_kernel("forward", tokens, offsets, 2)
    assert_close(means[:, -1].tolist(), [0.0, 3.0])
    del tokens
    assert_close(pooling.run_kernel("backward", means, offsets, rows)[-9:, -1].tolist(), [0.0] + [3 / 8] * 8)
