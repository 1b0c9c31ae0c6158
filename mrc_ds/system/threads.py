"""How the threads that compute on a CPU wait for one another."""

import os

_SPINS = "3000"  # OpenMP's own 300,000 last for milliseconds


def spin_briefly() -> None:
    """A thread that has done its share spins until the others have done theirs. If one of those has lost its core
    to another program, the spinning keeps it from getting this one, and training slows to half or less.

    Sleeping at once would cost an idle machine a wake-up for each operator, so they spin briefly and then sleep.
    OpenMP reads this as torch loads, and it lasts as long as the process, so only our own commands call it.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
