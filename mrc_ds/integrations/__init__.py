"""A reader as a part of other people's frameworks. Each file imports its own, which is not installed with mrc-ds."""
