"""A model that writes text, behind an endpoint or on this machine. Its replies are kept, so none is asked for twice."""
