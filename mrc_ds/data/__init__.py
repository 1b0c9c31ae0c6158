"""Files to examples, examples to windows, windows to packed batches."""
