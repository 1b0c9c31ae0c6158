"""All that touches DeepSpeed: starting it, its configuration, its engine and its files."""
