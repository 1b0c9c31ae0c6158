"""The first release had the settings here. They are now in `mrc_ds.settings`."""

from mrc_ds.settings.groups import *  # noqa: F403
from mrc_ds.settings.schema import map_paths as map_paths

HEADS = ("span", "esp", "xlrc", "esp+xlrc")
