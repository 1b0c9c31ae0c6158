"""Training under DeepSpeed. No other package imports it."""
