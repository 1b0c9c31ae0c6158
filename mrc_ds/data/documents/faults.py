"""What can be wrong with one document, while the others are still read."""

SCANNED = "It holds pictures but no text, so it is probably scanned. Run OCR on it first."


class Unreadable(Exception):
    """The message says why, in a sentence that a table can show beside the file's name."""
