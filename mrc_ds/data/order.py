"""Which windows each step, rank and pass reads. It depends on the seed and the step, never on what came before."""

import math
import zlib
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mrc_ds.data.windows.windower import Window

T = TypeVar("T")
R = TypeVar("R")


class TrainingOrder:
    def __init__(self, tokens: np.ndarray, *, batch_size: int, per_pass: int | None, ranks: int, seed: int) -> None:
        """`tokens` has the length of each training window."""
        self.tokens, self.batch_size, self.ranks, self.seed = tokens, batch_size, ranks, seed
        self.steps_per_epoch = math.ceil(len(tokens) / batch_size)
        share = math.ceil(min(batch_size, len(tokens)) / ranks)
        self.passes = math.ceil(share / (per_pass or share))
        self.per_pass = math.ceil(share / self.passes)
        self._shuffled = (-1, np.zeros(0, dtype=np.int64))

    def epoch(self, step: int) -> int:
        """Steps count from 1, epochs from 0."""
        return (step - 1) // self.steps_per_epoch

    def windows(self, step: int) -> np.ndarray:
        """The global batch, whatever the number of ranks. An epoch's last one may be short."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, np.random.default_rng([self.seed, epoch]).permutation(len(self.tokens))
        return self._shuffled[1][place * self.batch_size : (place + 1) * self.batch_size]

    def shares(self, step: int, rank: int) -> list[list[int]]:
        """One rank's windows, pass by pass. The longest go first, each to the lightest pass with room left."""
        windows = self.windows(step)
        bins: list[list[int]] = [[] for _ in range(self.ranks * self.passes)]
        loads = np.zeros(len(bins))
        for window in windows[np.argsort(-self.tokens[windows], kind="stable")]:
            lightest = int(loads.argmin())
            bins[lightest].append(int(window))
            loads[lightest] += self.tokens[window] if len(bins[lightest]) < self.per_pass else np.inf
        return bins[rank :: self.ranks]


def hide_sources(window: Window, chance: float, seed: int, epoch: int) -> Window:
    """Source dropout. All the windows of a question lose the same languages."""
    if not chance or not window.sources:
        return window

    def shown(language: str) -> bool:
        return np.random.default_rng([seed, epoch, window.example, zlib.crc32(language.encode())]).random() >= chance

    return replace(window, sources=tuple(source for source in window.sources if shown(source.language)))


def evaluation_rounds(examples: np.ndarray, tokens: np.ndarray, size: int) -> list[list[list[int]]]:
    """Batches of like lengths, in rounds that hold whole questions. A question's windows can then share their sources.

    A round has several batches only where one question has more windows than a batch holds.
    """
    questions = np.split(np.arange(len(examples)), np.flatnonzero(np.diff(examples)) + 1)
    rounds: list[list[list[int]]] = []
    for question in sorted(questions, key=lambda windows: -tokens[windows[0]]):
        if rounds and len(rounds[-1][-1]) + len(question) <= size:
            rounds[-1][-1] += question.tolist()
        else:
            rounds.append([question[start : start + size].tolist() for start in range(0, len(question), size)])
    return rounds


def prefetched(make: Callable[[T], R], items: Iterable[T], ahead: int = 2) -> Generator[R, None, None]:
    """`map`, kept ahead by a thread. Unlike a worker process, it needs no care over signals and cannot be orphaned."""
    with ThreadPoolExecutor(1, "prefetch") as pool:
        waiting: list[Future[R]] = []
        for item in items:
            waiting.append(pool.submit(make, item))
            if len(waiting) > ahead:
                yield waiting.pop(0).result()
        for future in waiting:
            yield future.result()
