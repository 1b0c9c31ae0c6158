"""Opens the model that a command names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mrc_ds.runs.folder import is_checkpoint
from mrc_ds.settings.flags import checked_layer
from mrc_ds.system import memory

if TYPE_CHECKING:
    from mrc_ds.answering.reader import Reader


@contextmanager
def opened(model: str, trust_remote_code: bool) -> Iterator[str]:
    """A checkpoint is a model folder for as long as the block lasts."""
    if is_checkpoint(Path(model)):
        from mrc_ds.training.checkpoints.as_model import model_of_checkpoint

        with model_of_checkpoint(Path(model), trust_remote_code) as folder:
            yield str(folder)
    else:
        yield model


def open_reader(model: str, flags: dict[str, str], trust_remote_code: bool, **loading: Any) -> "Reader":
    settings = checked_layer(flags)
    from mrc_ds.answering.reader import Reader

    with opened(model, trust_remote_code) as name:
        reader = Reader.from_pretrained(name, trust_remote_code=trust_remote_code, **loading, **settings)
    if reader.uses_torch:
        memory.reuse_freed_tensors()
    return reader
