"""The encoders, the heads, and the model folder."""
