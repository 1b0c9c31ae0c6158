"""Lets requests that wait at the same time share one call of the model."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

Work = Callable[[list[Any], Any], list[Any]]  # from items and their options, to a result for each item


class QueueFull(Exception):
    """As many requests wait as are allowed to."""


class _Job(NamedTuple):
    work: Work
    options: Hashable
    item: Any
    done: "asyncio.Future[Any]"


class Batcher:
    """Nobody waits for a batch to fill: whatever came while the model was busy goes in its next call."""

    def __init__(self, most_waiting: int) -> None:
        self.most_waiting = most_waiting
        self.waiting: list[_Job] = []
        self._running: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "model")

    async def run(self, work: Work, item: Any, options: Hashable) -> Any:
        """Items share a call if their `work` and `options` are equal."""
        if len(self.waiting) >= self.most_waiting:
            raise QueueFull
        job = _Job(work, options, item, asyncio.get_running_loop().create_future())
        self.waiting.append(job)
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._drain())
        return await job.done

    async def _drain(self) -> None:
        while self.waiting:
            kind = self.waiting[0][:2]
            jobs = [job for job in self.waiting if job[:2] == kind]
            self.waiting = [job for job in self.waiting if job[:2] != kind]
            await self._call(jobs)

    async def _call(self, jobs: list[_Job]) -> None:
        items = [job.item for job in jobs]
        try:
            results = await asyncio.wrap_future(self._thread.submit(jobs[0].work, items, jobs[0].options))
        except Exception as error:  # it is raised in the request that caused it, and in no other
            if len(jobs) > 1:
                for job in jobs:
                    await self._call([job])
            elif not jobs[0].done.cancelled():
                jobs[0].done.set_exception(error)
            return
        for job, result in zip(jobs, results, strict=True):
            if not job.done.cancelled():
                job.done.set_result(result)
