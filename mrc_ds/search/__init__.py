"""An index of passages on the disk: building it, keeping it up to date, and finding what may answer a question."""
