"""Segment pooling, forward and backward, against stock PyTorch and against the time to move its bytes."""

import heapq
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from mrc_ds.data.batches import pack
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.tokens import TextTokenizer, tokenizer_of
from mrc_ds.data.windows.windower import Windower
from mrc_ds.ops.pooling import segment_mean
from mrc_ds.proving.report import Row, against
from mrc_ds.proving.workloads import GPU, Options, spread
from mrc_ds.runs.tables import table
from mrc_ds.settings.groups import WindowSettings

WINDOWS, WIDTH = 64, 1024
COPY = "a copy of its bytes"


def microseconds(work: Callable[[], object]) -> list[float]:
    """On a GPU as a replayed graph, which takes the host out of it."""
    if GPU:
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                work()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        work = graph.replay
    timer = Timer("work()", globals={"work": work}, num_threads=torch.get_num_threads())
    return [1e6 * timer.timeit(100 if GPU else 1).median for _ in range(7 if GPU else 3)]


def run(options: Options) -> tuple[str, Any]:
    device, dtype = ("cuda", torch.float16) if GPU else ("cpu", torch.float32)
    windower = Windower(TextTokenizer.of(tokenizer_of(options.model)), WindowSettings())
    windows = windower.cut(read_files([options.train], Use.TRAIN).examples[:2000])
    offsets = pack(heapq.nlargest(WINDOWS, windows, key=lambda window: window.tokens)).segment_offsets.to(device)
    lengths = offsets.diff().long()
    segment = torch.repeat_interleave(lengths)
    tokens = torch.randn(len(segment), WIDTH, device=device, dtype=dtype, requires_grad=True)
    grads, spare = tokens.new_ones(len(lengths), WIDTH), torch.empty_like(tokens)

    def index_add(values: Tensor) -> Tensor:
        sums = torch.zeros(len(lengths), WIDTH, device=device).index_add(0, segment, values.float())
        return (sums / lengths[:, None]).to(dtype)

    forms: dict[str, Callable[[Tensor], Tensor]] = {
        "ours" if GPU else "ours (the twin)": lambda values: segment_mean(values, offsets),
        "index_add": index_add,
        "segment_reduce": lambda values: torch.segment_reduce(values, "mean", lengths=lengths, unsafe=True),
        **({"index_add, compiled": torch.compile(index_add)} if GPU else {}),
    }
    results = {COPY: microseconds(lambda: spare.copy_(tokens.detach()))}  # one read and one write
    for name, form in forms.items():
        results[name] = microseconds(lambda form=form: torch.autograd.grad(form(tokens), tokens, grads))  # type: ignore[misc]
    floor = statistics.median(results[COPY])
    cells = [[name, spread(times), f"{statistics.median(times) / floor:.2f}"] for name, times in results.items()]
    return table([f"{len(segment)} tokens, {len(lengths)} segments", "µs", "× the copy"], cells), results


def rows(options: Options) -> list[Row]:
    copy, ours, *stock = (statistics.median(times) for times in run(options)[1].values())
    return [
        against("pooling: time over a copy's", ours / copy, 1.5 if GPU else None, f"{ours:.0f} µs", at_most=True),
        against("pooling: speed", min(stock) / ours, 1 if GPU else None, "the best stock form"),
    ]
