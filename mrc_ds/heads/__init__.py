"""One file for each method. `contract.py` says what a head is, and `combining.py` finds one by its name."""
