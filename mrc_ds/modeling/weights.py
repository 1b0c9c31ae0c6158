"""The weights in a model folder, read one tensor at a time, so that nobody has to hold them all."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.files import weight_files

_RENAMES = {r"\.gamma$": ".weight", r"\.beta$": ".bias"}


class _ReadOnDemand(Mapping[str, Tensor]):
    _readers: dict[str, Callable[[], Tensor]]

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class Renamed(_ReadOnDemand):
    def __init__(self, weights: Mapping[str, Tensor], sources: Mapping[str, str]) -> None:
        """`sources` has, for each new name, the name in `weights`."""
        self._readers = {name: partial(weights.__getitem__, source) for name, source in sources.items()}


class StoredWeights(_ReadOnDemand):
    """By their names in the bare transformers encoder."""

    def __init__(
        self, folder: Path, prefixes: Sequence[str], modules: Mapping[str, str], *, safetensors_only: bool
    ) -> None:
        """Any of `prefixes` is taken off a name, and `modules` has our names for those that follow the encoder."""
        files = [file for file in weight_files(folder) if file.suffix == ".safetensors" or not safetensors_only]
        if not files:
            raise UserError(f"{folder} has no weights: model.safetensors is missing.")
        self._readers = {}
        renames = {rf"^({'|'.join(map(re.escape, prefixes))})\.": "", **_RENAMES}
        renames |= {rf"^{re.escape(theirs)}\.": f"{ours}." for theirs, ours in modules.items()}
        for file in files:
            try:
                for name, read in _readers(file).items():
                    for old, new in renames.items():
                        name = re.sub(old, new, name)
                    self._readers[name] = read
            except pickle.UnpicklingError:
                raise UserError(f"{file} is damaged or holds more than tensors, so it is not loaded.") from None
            except (OSError, RuntimeError, EOFError, SafetensorError) as error:
                raise UserError(f"{file} is damaged: {first_line(error)}") from None


def _open(file: Path) -> Any:
    """The default would map the whole file, which Linux refuses if it is larger than the host's memory."""
    return safe_open(file, "pt", backend="pread")


def _readers(file: Path) -> dict[str, Callable[[], Tensor]]:
    if file.suffix == ".safetensors":
        with _open(file) as opened:
            return {name: partial(_read_one, file, name) for name in opened.keys()}  # noqa: SIM118 (not a mapping)
    tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return {name: partial(tensors.__getitem__, name) for name in tensors}


def _read_one(file: Path, name: str) -> Tensor:
    with _open(file) as opened:
        tensor: Tensor = opened.get_tensor(name)
    return tensor
