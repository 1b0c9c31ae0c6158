"""People's documents as passages. `files.py` is the way in, and PDF and Word each have a file."""
