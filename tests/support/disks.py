"""A full disk, as near as a test can have one. Tests may run as root, whom no permission stops."""

import resource
from contextlib import contextmanager


@contextmanager
def largest_file(size):
    """As `ulimit -f` does, but in bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
