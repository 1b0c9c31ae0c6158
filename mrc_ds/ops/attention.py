"""Attention within each run of a packed batch: torch's fused variable-length kernels, and their twin."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from mrc_ds.data.batches import Ragged
from mrc_ds.ops.dropout import keep_mask

Backend = Literal["flash", "efficient", "twin"]


def backend_for(device: torch.device, dtype: torch.dtype, head_width: int) -> Backend:
    if device.type != "cuda" or dtype == torch.float64:
        return "twin"
    modern = torch.cuda.get_device_properties(device).major >= 8
    if dtype == torch.bfloat16 and not modern:
        return "twin"
    return "flash" if modern and dtype != torch.float32 and head_width <= 192 else "efficient"


def attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Ragged, keys: Ragged, *, scale: float, dropout: float = 0.0
) -> Tensor:
    """[Tq, heads, d] against [Tk, heads, d]: the n-th run of queries reads the n-th run of keys."""
    backend = backend_for(query.device, query.dtype, query.shape[2])
    if backend == "twin":
        return attention_twin(query, key, value, queries, keys, scale=scale, dropout=dropout)
    if backend == "efficient" and dropout:
        return _padded(query, key, value, queries, keys, scale, dropout)
    width = query.shape[2]
    if width % 8:  # both kernels load 16 bytes at a time
        query, key, value = (functional.pad(part, (0, -width % 8)) for part in (query, key, value))
    layout = queries.offsets, keys.offsets, queries.longest, keys.longest
    output: Tensor
    if backend == "flash":  # the public varlen_attn has no dropout
        flash = torch.ops.aten._flash_attention_forward
        output = flash(query, key, value, *layout, dropout, False, False, scale=scale)[0]
    else:
        efficient = torch.ops.aten._efficient_attention_forward
        trains = torch.is_grad_enabled() and any(part.requires_grad for part in (query, key, value))
        output = efficient(query[None], key[None], value[None], None, *layout, dropout, 0, trains, scale=scale)[0]
        output = output.squeeze(0)
    return output[..., :width] if width % 8 else output


def _padded(
    query: Tensor, key: Tensor, value: Tensor, queries: Ragged, keys: Ragged, scale: float, dropout: float
) -> Tensor:
    """Given offsets, the efficient kernel draws other dropout masks backward than forward. Padded, it does not.

    Its forward pass places each head in the random stream as if there were no keys, and its backward pass does not.
    """
    real = keys.pad(key.new_ones(keys.rows, dtype=torch.bool))[:, None, None]
    query, key, value = (
        runs.pad(part).transpose(1, 2) for runs, part in ((queries, query), (keys, key), (keys, value))
    )
    output = functional.scaled_dot_product_attention(query, key, value, real, dropout, scale=scale)
    return queries.unpad(output.transpose(1, 2))


def attention_twin(
    query: Tensor, key: Tensor, value: Tensor, queries: Ragged, keys: Ragged, *, scale: float, dropout: float = 0.0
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
    outputs = [_one_run(*run, scale, dropout).transpose(0, 1) for run in runs]
    return torch.cat(outputs).to(query.dtype)


def _one_run(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    query, key, value = query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1)
    if not dropout:
        return functional.scaled_dot_product_attention(query[None], key[None], value[None], scale=scale).squeeze(0)
    weights = ((query * scale) @ key.mT).softmax(-1)  # [heads, queries, keys]
    mask, factor = keep_mask(weights, dropout)
    return (weights * mask) @ value * factor
