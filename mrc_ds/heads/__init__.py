"""One file for each method. `contract.py` says what a head is, and `lookup.py` finds one by its name."""
