"""The fast paths of a step, and the trial that chooses among them."""
