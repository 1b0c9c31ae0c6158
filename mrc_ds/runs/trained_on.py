"""Which questions a run's model has been trained on, as digests, so that a score on them can be marked.

They stay in the run's folder, as anyone with a model's digests could test whether a text was among its data.
"""

import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mrc_ds.runs.folder import RunFolder, is_checkpoint
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import written_aside

TRAINED_ON_FORMAT = 1


@lru_cache(maxsize=16)  # the questions on a passage mostly follow one another
def text_digest(text: str) -> int:
    """Case and white space make no other text."""
    return xxhash.xxh3_64_intdigest("".join(text.casefold().split()).encode())


def digests_of(pairs: Iterable[tuple[str, str]]) -> np.ndarray:
    """One for each question with its passage."""
    texts = (f"{text_digest(question)} {text_digest(passage)}" for question, passage in pairs)
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) for text in texts), np.uint64)


def write_trained_on(run: RunFolder, digests: np.ndarray) -> None:
    with written_aside(run.trained_on) as aside:
        aside.write_bytes(save({"digests": digests}, {"format_version": str(TRAINED_ON_FORMAT)}))


def trained_on(model: str) -> np.ndarray:
    """Of a run's model, adapter or checkpoint. Empty for any other model, of which nothing is known."""
    folder = Path(os.path.abspath(model))
    path = RunFolder(folder.parent.parent if is_checkpoint(folder) else folder.parent).trained_on
    if not (path.is_file() and (folder.name in ("model", "adapter") or is_checkpoint(folder))):
        return digests_of([])
    try:
        with safe_open(path, "numpy") as file:
            check_format(int(file.metadata()["format_version"]), TRAINED_ON_FORMAT, path)
            digests: np.ndarray = file.get_tensor("digests")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}. Delete it, and no score of this model is marked.") from None
    return digests
