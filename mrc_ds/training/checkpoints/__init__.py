"""Writing and verifying checkpoints, resuming from them, and the final model."""
