"""Train and serve extractive reading-comprehension models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mrc_ds.answering.pipelines import pipeline
    from mrc_ds.answering.reader import Reader
    from mrc_ds.outputs.answer import Answer
    from mrc_ds.search.index import Index
    from mrc_ds.settings.groups import Settings
    from mrc_ds.system.errors import UserError
    from mrc_ds.training.fit import fit

__version__ = "0.1.0"
__all__ = ["Answer", "Index", "Reader", "Settings", "UserError", "fit", "pipeline"]

# Loaded on first use, so that `import mrc_ds` does not load torch.
_HOMES = {
    "Answer": "outputs.answer",
    "Index": "search.index",
    "Reader": "answering.reader",
    "Settings": "settings.groups",
    "UserError": "system.errors",
    "fit": "training.fit",
    "pipeline": "answering.pipelines",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mrc_ds' has no attribute {name!r}")
    import_module("mrc_ds.system.cache").place_caches()
    return getattr(import_module(f"mrc_ds.{_HOMES[name]}"), name)
