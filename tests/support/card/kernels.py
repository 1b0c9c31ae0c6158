"""The operators that a CPU lacks, or computes in another way. Each first checks what CUDA's kernel would."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from mrc_ds.ops import pooling
from tests.support.card.state import Plain, capability, counts, is_on_card, require


class _Attention(NamedTuple):
    """One call of a variable-length kernel, on rows of the shape [tokens, heads, width]."""

    query_offsets: torch.Tensor
    key_offsets: torch.Tensor
    dropout: float
    causal: bool
    scale: float
    left: int | None = None
    right: int | None = None

    def _runs(self, query, key, seed):
        """For each run: its queries, its keys, its weights [heads, queries, keys] in fp32, and dropout's factors."""
        generator = torch.Generator().manual_seed(int(seed))
        bounds = (pairwise(Plain.tolist(offsets)) for offsets in (self.query_offsets, self.key_offsets))
        for queries, keys in zip(*bounds, strict=True):
            queries, keys = slice(*queries), slice(*keys)
            scores = torch.einsum("qhd,khd->hqk", query[queries].float(), key[keys].float()) * self.scale
            behind = torch.arange(scores.shape[1])[:, None] - torch.arange(scores.shape[2])
            if self.left is not None:
                scores.masked_fill_(behind > self.left, -torch.inf)
            if (right := 0 if self.causal else self.right) is not None:
                scores.masked_fill_(-behind > right, -torch.inf)
            kept = torch.rand(scores.shape, generator=generator) >= self.dropout if self.dropout else 1
            yield queries, keys, scores.softmax(-1), kept / (1 - self.dropout)

    def forward(self, query, key, value, longest_query, longest_key):
        """The output, and the seed from which the backward pass draws the same masks."""
        require(query.dtype == key.dtype == value.dtype, "attention takes tensors of one precision")
        require(query.dtype != torch.bfloat16 or capability() >= (8, 0), "attention in bf16 needs sm_80")
        require(query.shape[2] % 8 == 0, "attention needs a width that 8 divides")
        require(all(part.stride(-1) == 1 for part in (query, key, value)), "attention needs contiguous rows")
        for offsets, longest, rows in (self.query_offsets, longest_query, query), (self.key_offsets, longest_key, key):
            require(offsets.dtype == torch.int32 and offsets[-1] == len(rows), "int32 offsets must cover all rows")
            require(offsets.diff().max() <= longest, "a run is longer than max_seqlen")
        seed, output = torch.randint(2**31, ()) if self.dropout else torch.tensor(0), torch.empty_like(query)
        for queries, keys, weights, kept in self._runs(query, key, seed):
            rounded = (weights * kept).to(query.dtype).float()  # as the kernels do before their second product
            output[queries] = torch.einsum("hqk,khd->qhd", rounded, value[keys].float())
        return output, seed

    def backward(self, gradient, query, key, value, output, seed):
        of_query, of_key, of_value = map(torch.empty_like, (query, key, value))
        for queries, keys, weights, kept in self._runs(query, key, seed):
            own = gradient[queries].float()
            of_weights = torch.einsum("qhd,khd->hqk", own, value[keys].float()) * kept
            expected = (own * output[queries].float()).sum(2).T[:, :, None]
            of_scores = (weights * (of_weights - expected)).to(query.dtype).float() * self.scale
            of_query[queries] = torch.einsum("hqk,khd->qhd", of_scores, key[keys].float())
            of_key[keys] = torch.einsum("hqk,qhd->khd", of_scores, query[queries].float())
            of_value[keys] = torch.einsum("hqk,qhd->khd", weights * kept, own)
        return of_query, of_key, of_value


def _sides(options):
    return options["scale"], options.get("window_size_left"), options.get("window_size_right")


def _flash(query, key, value, *layout, **options):
    *offsets, longest_query, longest_key, dropout, causal, _ = layout
    counts["flash"] += 1
    is_served = capability() >= (8, 0) and query.dtype != torch.float32 and query.shape[2] <= 256
    require(is_served, "flash attention needs sm_80, half precision and a width of at most 256")
    call = _Attention(*offsets, dropout, causal, *_sides(options))
    output, seed = call.forward(query, key, value, longest_query, longest_key)
    return output, torch.zeros(1), seed, torch.zeros(1), torch.zeros(0)


def _flash_backward(gradient, query, key, value, output, _logsumexp, *layout, **options):
    *offsets, _, _, dropout, causal, seed, _ = layout
    return _Attention(*offsets, dropout, causal, *_sides(options)).backward(gradient, query, key, value, output, seed)


def _efficient(query, key, value, _bias, *layout, scale):
    query_offsets, key_offsets, longest_query, longest_key, dropout, mask, *with_logsumexp = layout
    counts["efficient"] += 1
    aligned = all(part.stride(axis) * part.itemsize % 16 == 0 for part in (query, key, value) for axis in (1, 2))
    require(aligned, "efficient attention needs strides of whole 16 bytes")
    call = _Attention(query_offsets, key_offsets, dropout, bool(mask), scale)
    output, seed = call.forward(query[0], key[0], value[0], longest_query, longest_key)
    logsumexp = torch.zeros(int(any(with_logsumexp)))
    return output[None].contiguous(), logsumexp, seed, torch.zeros(1), longest_query, longest_key


def _efficient_backward(gradient, query, key, value, _bias, output, *layout, scale):
    *offsets, longest_query, longest_key, logsumexp, dropout, seed, _, mask, _ = layout
    require(len(logsumexp), "the forward pass of efficient attention kept no logsumexp")
    require(longest_query <= query.shape[1] and longest_key <= key.shape[1], "max_seqlen is more than all the rows")
    parts = (part[0] for part in (gradient, query, key, value, output))
    return *(part[None] for part in _Attention(*offsets, dropout, bool(mask), scale).backward(*parts, seed)), None


def _in_fp32(operator, rounded):
    """CUDA keeps a layer norm's statistics in fp32, and rounds only the first few results to the input's precision.

    A CPU rounds them all, and in fp16 one over the root of epsilon then overflows.
    """

    def run(*args):
        results = operator(*tree_map_only(torch.Tensor, torch.Tensor.float, args))
        narrow = tree_map_only(torch.Tensor, lambda result: Plain.to(result, args[0].dtype), results[:rounded])
        return *narrow, *results[rounded:]

    return run


KERNELS = {
    "_flash_attention_forward": _flash,
    "_flash_attention_backward": _flash_backward,
    "_efficient_attention_forward": _efficient,
    "_efficient_attention_backward": _efficient_backward,
    "native_layer_norm": _in_fp32(torch.ops.aten.native_layer_norm, rounded=1),
    "native_layer_norm_backward": _in_fp32(torch.ops.aten.native_layer_norm_backward, rounded=3),
}


def pool(direction, source, offsets, rows):
    """Stands for `pooling.run_kernel`. The kernels' own source is run by `tests/ops/test_pooling.py`."""
    counts["pooling"] += 1
    require(is_on_card(source) and is_on_card(offsets), "the pooling kernel was given an address on the host")
    if direction == "forward":
        return pooling.forward_twin(source, offsets)
    return pooling.backward_twin(source, offsets, rows)
