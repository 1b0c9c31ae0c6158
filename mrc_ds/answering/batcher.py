"""Decides which requests the model reads next, and which of them share a call."""

import asyncio
import math
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

Work = Callable[[list[Any], Any], list[Any]]  # from items and their options, to a result for each item
_WINDOWS_IN_A_CALL = 64  # Requests share a call up to this, so a long queue takes no more memory than a short one.


class _Abandoned(Exception):
    """Nobody waits for the running call any more."""


@dataclass(eq=False)
class _Job:
    work: Work
    options: Hashable
    item: Any
    windows: int
    result: "Future[Any]" = field(default_factory=Future)  # It stays pending while it runs, so it can be cancelled.

    @property
    def size(self) -> int:
        """0 for up to 3 windows, 1 for up to 15, 2 for up to 63, and so on."""
        return (max(self.windows, 1).bit_length() - 1) // 2

    def shares_call_with(self, other: "_Job") -> bool:
        return (self.work, self.options, self.size) == (other.work, other.options, other.size)


class Batcher:
    """Runs jobs on one thread, the oldest first. Nobody waits for a batch to fill: whatever came while the model was
    busy goes in its next call.

    The work must call `before_pass` before each pass of the model. There a long job lets one call of shorter jobs
    through, so those wait for one pass and not for all of it, and the long job still moves on.
    """

    def __init__(self) -> None:
        self._waiting: list[_Job] = []
        self._running: list[list[_Job]] = []  # the calls under way; each has paused for the one after it
        self._lock = threading.Lock()  # for `_waiting`, which the event loop and the model's thread both change
        self._thread = ThreadPoolExecutor(1, "model")

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def run(self, work: Work, item: Any, options: Hashable, windows: int) -> Any:
        """Items may share a call if their `work` and `options` are equal. Cancelling this drops the item's work."""
        job = _Job(work, options, item, windows)
        with self._lock:
            self._waiting.append(job)
        self._thread.submit(self._run_next)
        try:
            return await asyncio.wrap_future(job.result)
        finally:
            with self._lock, suppress(ValueError):
                self._waiting.remove(job)

    def before_pass(self) -> None:
        jobs = self._running[-1]
        self._run_next(smaller_than=jobs[0].size)
        if all(job.result.cancelled() for job in jobs):
            raise _Abandoned

    def _run_next(self, smaller_than: float = math.inf) -> None:
        jobs: list[_Job] = []
        with self._lock:
            for job in [job for job in self._waiting if job.size < smaller_than]:
                fits = sum(other.windows for other in jobs) + job.windows <= _WINDOWS_IN_A_CALL
                if not jobs or (fits and job.shares_call_with(jobs[0])):
                    jobs.append(job)
                    self._waiting.remove(job)
        if jobs:
            self._call(jobs)

    def _call(self, jobs: list[_Job]) -> None:
        self._running.append(jobs)
        try:
            results = jobs[0].work([job.item for job in jobs], jobs[0].options)
            for job, result in zip(jobs, results, strict=True):
                with suppress(InvalidStateError):  # Its client has gone.
                    job.result.set_result(result)
        except _Abandoned:
            pass
        except Exception as error:  # It is raised in the request that caused it, and in no other.
            if len(jobs) > 1:
                for job in jobs:
                    self._call([job])
            else:
                with suppress(InvalidStateError):
                    jobs[0].result.set_exception(error)
        finally:
            self._running.pop()
