"""The checks and measurements of a card, for `mrc-ds prove`, `make test-gpu` and `make benchmark` alike."""
