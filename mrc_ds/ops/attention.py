"""Attention within each run of a packed batch: torch's fused variable-length kernels, and their twin."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from mrc_ds.data.batches import Ragged
from mrc_ds.ops import switches
from mrc_ds.ops.dropout import keep_mask
from mrc_ds.system.errors import first_line

log = logging.getLogger(__name__)

Backend = Literal["flash", "efficient", "padded", "twin"]
_QUERIES_AT_ONCE = 128  # in the twin's local attention
_LONGEST_MASK = 2048  # tokens. The padded form of local attention holds a mask of this squared for each run


def backend_for(device: torch.device, dtype: torch.dtype, head_width: int) -> Backend:
    wanted, kernel = switches.current().attention, kernel_for(device, dtype, head_width)
    if kernel is None or wanted == "twin":
        return "twin"
    return kernel if wanted == "fused" and not why_not_fused(device, dtype, head_width) else "padded"


def kernel_for(device: torch.device, dtype: torch.dtype, head_width: int) -> Backend | None:
    if device.type != "cuda" or dtype == torch.float64:
        return None
    modern = torch.cuda.get_device_properties(device).major >= 8
    if dtype == torch.bfloat16 and not modern:
        return None
    return "flash" if modern and dtype != torch.float32 and head_width <= 192 else "efficient"


@cache
def why_not_fused(device: torch.device, dtype: torch.dtype, head_width: int) -> str | None:
    """Holds the kernel's forward pass to the twin, on first use. None if it is fit to use."""
    kernel = kernel_for(device, dtype, head_width)
    if kernel is None:
        return "no fused kernel suits this device"
    runs = Ragged.of([5, 130, 1, 64])
    runs = runs._replace(offsets=runs.offsets.to(device))
    values = torch.randn(3, runs.rows, 2, head_width, generator=torch.Generator().manual_seed(0))
    query, key, value = values.to(device, dtype)
    try:
        for reach, causal in product((None, 16) if kernel == "flash" else (None,), (False, True)):
            found = _fused(kernel, query, key, value, runs, runs, head_width**-0.5, 0.0, reach, causal)
            wanted = attention_twin(query, key, value, runs, runs, scale=head_width**-0.5, reach=reach, causal=causal)
            torch.testing.assert_close(found, wanted, atol=5e-2, rtol=5e-2)
    except (AssertionError, RuntimeError, TypeError) as error:  # these operators are torch's own, and may change
        reason = f"{type(error).__name__}: {first_line(error)}"
        log.warning("The %s attention kernel cannot be used (%s). The padded form runs instead.", kernel, reason)
        return reason
    return None


def without_cudnn_attention(device: torch.device) -> AbstractContextManager[Any]:
    """For code that calls `scaled_dot_product_attention`. On sm_90 that prefers cuDNN, which plans each shape anew."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Ragged,
    keys: Ragged,
    *,
    scale: float,
    dropout: float = 0.0,
    reach: int | None = None,
    causal: bool = False,
) -> Tensor:
    """[Tq, heads, d] against [Tk, heads, d]: the n-th run of queries reads the n-th run of keys.

    With `reach` or `causal`, the runs are the same on both sides. A token then reads only those at most so far from
    it, or none that come after it. Keys and values may have fewer heads, each shared by a group of the query's.
    """
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (part[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for part in (key, value))
    backend = backend_for(query.device, query.dtype, query.shape[2])
    if backend != "twin" and reach is not None and reach + 1 >= keys.longest:
        reach = None  # it hides nothing, and would rule out a kernel
    pads = backend == "padded" or (backend == "efficient" and (dropout or reach is not None))
    if backend == "twin" or (pads and reach is not None and keys.longest > _LONGEST_MASK):
        return attention_twin(
            query, key, value, queries, keys, scale=scale, dropout=dropout, reach=reach, causal=causal
        )
    if pads:
        return _padded(query, key, value, queries, keys, scale, dropout, reach, causal)
    return _fused(backend, query, key, value, queries, keys, scale, dropout, reach, causal)


def _fused(
    backend: Backend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Ragged,
    keys: Ragged,
    scale: float,
    dropout: float,
    reach: int | None,
    causal: bool = False,
) -> Tensor:
    width = query.shape[2]
    if width % 8:  # both kernels load 16 bytes at a time
        query, key, value = (functional.pad(part, (0, -width % 8)) for part in (query, key, value))
    # In a graph's bucket `longest` is only a limit. The efficient kernel's backward pass refuses one above the rows.
    layout = queries.offsets, keys.offsets, min(queries.longest, queries.rows), min(keys.longest, keys.rows)
    output: Tensor
    if backend == "flash":  # the public varlen_attn has no dropout
        flash = torch.ops.aten._flash_attention_forward
        sides = {} if reach is None else {"window_size_left": reach, "window_size_right": 0 if causal else reach}
        output = flash(query, key, value, *layout, dropout, causal, False, scale=scale, **sides)[0]
    else:
        efficient = torch.ops.aten._efficient_attention_forward
        trains = torch.is_grad_enabled() and any(part.requires_grad for part in (query, key, value))
        mask = int(causal)  # 1 stands for a causal mask that starts at each run's first token
        output = efficient(query[None], key[None], value[None], None, *layout, dropout, mask, trains, scale=scale)[0]
        output = output.squeeze(0)
    return output[..., :width] if width % 8 else output


def visible(queries: Tensor, keys: Tensor, reach: int | None, causal: bool) -> Tensor:
    """[queries, keys]: whether a token at the first place reads one at the second. Give `reach`, `causal` or both."""
    behind = queries[:, None] - keys
    if reach is None:
        return behind >= 0
    return (behind <= reach) & (behind >= (0 if causal else -reach))


def _padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Ragged,
    keys: Ragged,
    scale: float,
    dropout: float,
    reach: int | None = None,
    causal: bool = False,
) -> Tensor:
    """Stock attention on padded runs: the plain form on a GPU, which unlike the twin never waits for the device.

    It also does what the efficient kernel cannot when it is given offsets. That has no local attention on both sides,
    and draws other dropout masks backward than forward.
    """
    seen = keys.pad(key.new_ones(keys.rows, dtype=torch.bool))[:, None, None]  # [runs, 1, 1, keys]
    if reach is not None or causal:  # a padding query may read padding, so that no row of the mask is empty
        places = torch.arange(keys.longest, device=key.device)
        seen = (seen | ~seen.mT) & visible(places, places, reach, causal)
    query, key, value = (
        runs.pad(part).transpose(1, 2) for runs, part in ((queries, query), (keys, key), (keys, value))
    )
    output = functional.scaled_dot_product_attention(query, key, value, seen, dropout, scale=scale)
    return queries.unpad(output.transpose(1, 2))


def attention_twin(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Ragged,
    keys: Ragged,
    *,
    scale: float,
    dropout: float = 0.0,
    reach: int | None = None,
    causal: bool = False,
) -> Tensor:
    """One run at a time, in fp32 at least."""
    wide = torch.promote_types(query.dtype, torch.float32)
    query_lengths, key_lengths = queries.offsets.diff().tolist(), keys.offsets.diff().tolist()
    runs = zip(
        query.to(wide).split(query_lengths),
        key.to(wide).split(key_lengths),
        value.to(wide).split(key_lengths),
        strict=True,
    )
    outputs = [_read(*piece, scale, dropout) for run in runs for piece in _pieces(*run, reach, causal)]
    return torch.cat(outputs).to(query.dtype)


def _pieces(
    query: Tensor, key: Tensor, value: Tensor, reach: int | None, causal: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    """A run whole, or for local attention, each stretch of queries with the keys in its reach and their mask."""
    length, places = len(query), partial(torch.arange, device=key.device)
    if reach is None or length <= reach + 1:
        yield query, key, value, visible(places(length), places(length), None, causal) if causal else None
        return
    for number, stretch in enumerate(query.split(_QUERIES_AT_ONCE)):
        start, stop = number * _QUERIES_AT_ONCE, number * _QUERIES_AT_ONCE + len(stretch)
        near = slice(max(start - reach, 0), min(stop + reach, length))
        yield (
            stretch,
            key[near],
            value[near],
            visible(places(start, stop), places(near.start, near.stop), reach, causal),
        )


def _read(query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, scale: float, dropout: float) -> Tensor:
    query, key, value = query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1)
    if not dropout:
        read = functional.scaled_dot_product_attention(query[None], key[None], value[None], seen, scale=scale)
        return read.squeeze(0).transpose(0, 1)
    logits = (query * scale) @ key.mT  # [heads, queries, keys]
    weights = (logits if seen is None else logits.masked_fill(~seen, -torch.inf)).softmax(-1)
    mask, factor = keep_mask(weights, dropout)
    return ((weights * mask) @ value * factor).transpose(0, 1)
