"""One file for each way of training. `contract.py` says what a technique is, and `lookup.py` finds those of a run."""
