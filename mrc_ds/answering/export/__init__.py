"""Models for other runtimes: ONNX, with or without int8, and plain transformers."""
