"""Questions asked of a folder of documents: `mrc-ds extract`, and `ask --passages` on a folder."""
