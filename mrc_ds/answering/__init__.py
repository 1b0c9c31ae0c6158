"""A trained model at work. Nothing here needs DeepSpeed."""
