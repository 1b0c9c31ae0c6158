"""Building one side of a parallel corpus, with a model or a service."""
