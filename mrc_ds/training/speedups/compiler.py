"""Compiled layers in a real run. The compiler may fail there even after a trial, and the run goes on without it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from mrc_ds.system import ranks
from mrc_ds.system.errors import first_line

log = logging.getLogger(__name__)

T = TypeVar("T")


def both_ways_at_once() -> AbstractContextManager[Any]:
    """Else a backward pass may be compiled only when it runs, which is too late to start the pass again."""
    from torch._functorch import config

    return config.patch(force_non_lazy_backward_lowering=True)


class Compiling:
    """Whether this run's layers go through the compiler, which compiles each on its first use."""

    def __init__(self, wanted: bool) -> None:
        self._wanted = self._on = wanted
        self._fault: str | None = None  # on this rank

    def bypassed(self) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager") if self._wanted else nullcontext()

    @contextmanager
    def forward(self, work: Callable[[], T]) -> Iterator[T]:
        """Gives the result of `work`, which is run again uncompiled if the compiler fails.

        Run the backward pass within the block, as it may recompute the forward one and must then do it the same way.
        """
        # Loading the compiler sets a variable of the environment, which importing mrc-ds must not do.
        from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

        with ExitStack() as stack:
            if self._on and not self._fault:
                try:
                    with both_ways_at_once():
                        result = work()
                except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                    self._fault = first_line(getattr(error, "inner_exception", error))
            if not self._on or self._fault:
                stack.enter_context(self.bypassed())
                result = work()
            yield result

    def agree(self) -> None:
        """Once the compiler has failed on any rank, none uses it. All ranks must call this together."""
        if self._on and ranks.largest(int(bool(self._fault)))[0]:
            fault = next(filter(None, ranks.gather(self._fault)))
            log.warning("Compiled layers are off, as the compiler failed: %s", fault)
            self._on = False
