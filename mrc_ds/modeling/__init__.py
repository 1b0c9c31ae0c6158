"""A model is an encoder and a head: fusing, loading, running, saving and exporting it."""
