"""From text, PDF and Word files to the text that a person reads in them, and from that to passages."""
