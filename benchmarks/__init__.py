"""Speed and memory, beside the tools that people would use otherwise. `python -m benchmarks --help`."""
