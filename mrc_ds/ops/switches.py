"""Which form the operators take on a GPU. They hold for the whole process, as backward runs on a thread of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple


class Switches(NamedTuple):
    attention: Literal["fused", "padded", "twin"] = "fused"
    kernels: bool = True  # for pooling


_stack = [Switches()]


def current() -> Switches:
    return _stack[-1]


@contextmanager
def using(switches: Switches) -> Iterator[None]:
    _stack.append(switches)
    try:
        yield
    finally:
        _stack.pop()
