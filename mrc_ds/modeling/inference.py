"""Runs a model over windows, spread over the ranks, and collects the logits of each window once."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mrc_ds.data.batches import Batch
from mrc_ds.data.order import evaluation_rounds, prefetched
from mrc_ds.data.windows.windower import Window
from mrc_ds.modeling.carried_answers import Passage, Testimony, gathered
from mrc_ds.modeling.model import Model, ModelOutput
from mrc_ds.modeling.rows import Row, joined
from mrc_ds.ops.attention import without_cudnn_attention
from mrc_ds.outputs.lookup import outputs_of
from mrc_ds.runs.logits import Logits
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.system import ranks, signals
from mrc_ds.system.devices import not_finite
from mrc_ds.system.progress import progress

log = logging.getLogger(__name__)

_Testimonies = dict[int, dict[str, Testimony]]  # by question and language


class Windows(Protocol):
    """A `WindowStore` or a `WindowList`."""

    tokens: np.ndarray
    examples: np.ndarray

    def take(self, indices: Sequence[int]) -> list[Window]: ...


class WindowList:
    def __init__(self, windows: list[Window]) -> None:
        self._windows = windows
        self.tokens = np.array([window.tokens for window in windows])
        self.examples = np.array([window.example for window in windows])

    def take(self, indices: Sequence[int]) -> list[Window]:
        return [self._windows[index] for index in indices]


@torch.no_grad()
def read_logits(
    model: Model,
    windows: Windows,
    ids: list[str],
    *,
    device: torch.device,
    batch_size: int,
    filler: Window | None = None,
    run: Callable[[Batch, bool], ModelOutput] | None = None,
) -> Logits | None:
    """Given a `filler`, all ranks share the work and must call this together, and only rank 0 gets the result.

    `run` calls the model, where something else has to, such as DeepSpeed.
    """
    rank, size = (ranks.rank(), ranks.size()) if filler else (0, 1)
    spec, rounds = model.spec, evaluation_rounds(windows.examples, windows.tokens, batch_size)
    mine = [(batch, batch is batches[-1]) for batches in rounds[rank::size] for batch in batches]
    passes = max(sum(map(len, rounds[other::size])) for other in range(size))
    mine += [([], False)] * (passes - len(mine))  # ZeRO-3 needs equally many passes on every rank

    def load(indices: list[int]) -> tuple[list[Window], Batch]:
        taken = windows.take(indices)
        return taken, model.pack(taken or [filler]).pinned(device)  # type: ignore[list-item]

    rows: dict[int, Row] = {}
    heard: _Testimonies = {}
    waiting: list[_Pass] = []  # fetched as late as can be, so that the GPU never waits for us
    with (
        progress("predicting", len(mine), "batches") if len(mine) > 1 else nullcontext(lambda _: None) as advance,
        without_cudnn_attention(device),
    ):
        loaded = prefetched(load, (indices for indices, _ in mine))
        for (indices, ends_round), (taken, batch) in zip(mine, loaded, strict=True):
            output = (run or model)(batch.to(device), spec.answers.xlrc_carry)
            waiting.append(_Pass(indices, taken, output.logits, output.arrays, output.middle))
            if ends_round and spec.answers.xlrc_carry:  # the middle layer is too large to keep
                _fetch(waiting, spec, rows, heard)
            advance(1)
            if filler:
                signals.stop_if_asked()
    _fetch(waiting, spec, rows, heard)

    for more_rows, more_heard in ranks.gather((rows, heard), may_take_long=True) if filler else []:
        rows |= more_rows
        heard |= more_heard
    ordered = [rows[index] for index in sorted(rows)]
    testimonies = [testimony for own in heard.values() for testimony in own.values()]
    if not (all(map(Row.is_finite, ordered)) and all(map(Testimony.is_finite, testimonies))):
        raise not_finite("The model's logits", device, next(model.parameters()).dtype)
    if rank:
        return None
    logits = joined(ordered, ids, spec.abstains, spec.outputs)
    if not spec.answers.xlrc_carry:
        return logits
    carried = gathered([heard[question] for question in range(len(ids))], ordered)
    counts = carried.counts(spec.answers.xlrc_carry_floor)
    if len(ids) > 1 or counts["unlike_translations"]:
        log.info(
            "Answers are carried to %d of %d questions; %d have no translation; %d translations are too unlike.",
            *(counts["questions_with_votes"], len(ids), counts["questions_without_translation"]),
            counts["unlike_translations"],
        )
    return replace(logits, carried=carried)


class _Pass(NamedTuple):
    indices: list[int]
    windows: list[Window]
    logits: Tensor
    arrays: dict[str, Tensor]
    middle: Tensor | None


def _sizes(windows: Sequence[Window], level: str, rows: int) -> list[int]:
    """Each window's number of rows, and then that of the rest, which are a filler's or the sources'."""
    sizes = [window.count(level) for window in windows]
    return [*sizes, rows - sum(sizes)]


def _by_window(values: Tensor, windows: Sequence[Window], level: str) -> list[np.ndarray]:
    return np.split(values.float().cpu().numpy(), np.cumsum([window.count(level) for window in windows], dtype=int))


def _fetch(waiting: list[_Pass], spec: ModelSpec, rows: dict[int, Row], heard: _Testimonies) -> None:
    """Empties `waiting`, which holds whole questions, into the target windows' `rows` and into `heard`."""
    texts: dict[int, dict[str, list[tuple[Window, Tensor, Row]]]] = {}  # by question and language
    outputs = outputs_of(spec)
    for indices, windows, logits, arrays, middle in waiting:
        spans = _by_window(logits, windows, "token")
        further = [(output, _by_window(arrays[output.name], windows, output.rows)) for output in outputs]
        states = None if middle is None else middle.split_with_sizes(_sizes(windows, "token", len(middle)))
        for number, (index, window) in enumerate(zip(indices, windows, strict=True)):
            row = Row.of(window, spans[number], [(output, values[number]) for output, values in further])
            if not window.language:
                rows[index] = row
            if states is not None:
                by_language = texts.setdefault(window.example, {})
                by_language.setdefault(window.language, []).append((window, states[number], row))
    waiting.clear()
    for question, by_language in texts.items():
        sides = {language: list(zip(*parts, strict=True)) for language, parts in by_language.items()}
        target = Passage.of(*sides.pop("")[:2])
        heard[question] = {
            language: Testimony.of(target, Passage.of(own_windows, states), own_rows, spec.abstains)
            for language, (own_windows, states, own_rows) in sides.items()
        }
