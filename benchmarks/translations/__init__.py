"""What translations give a reader, on real files at a size that a CPU can do. `docs/results.md` has the commands."""
