"""The first release had `Reader` here. It is now in `mrc_ds.answering`."""

from mrc_ds.answering.reader import Reader

__all__ = ["Reader"]
