"""One file for each family of encoders. `contract.py` says what an encoder is, and `choosing.py` picks one."""
