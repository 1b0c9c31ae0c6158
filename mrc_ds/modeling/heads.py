"""The first release had the heads' contract here. It is now in `mrc_ds.heads.contract`."""

from mrc_ds.heads.contract import HeadConfig, HeadOutput, boundary_loss

__all__ = ["HeadConfig", "HeadOutput", "boundary_loss"]
