"""A model's name as a local folder, downloaded from the Hugging Face Hub if need be."""

import fnmatch
from contextlib import suppress
from pathlib import Path
from typing import Any

from mrc_ds.system import adapters, ranks
from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.files import WEIGHT_FILES, read_stored_json, weight_files
from mrc_ds.system.logs import bars_shown

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.py"]
_CARD = "README.md"  # it says what the model was trained on
_EXPORTED_GRAPH = "model.onnx*"


def model_folder(name: str, revision: str | None = None, *, within: tuple[Path, ...] = ()) -> Path:
    """A LoRA adapter is merged with its base. `within` has the adapters whose base this is."""
    folder = _own_folder(name, revision)
    if not adapters.is_adapter(folder):
        return folder
    if folder.resolve() in within:
        raise UserError(f"The adapter {name} names itself as its base.")
    base = adapters.base_of(folder)
    try:
        base_folder = model_folder(*base, within=(*within, folder.resolve()))
    except UserError as error:
        raise UserError(f"{name} is an adapter, and needs the base that {adapters.CONFIG} names. {error}") from None
    return adapters.merged(folder, base_folder)


def _is_hub_name(name: str) -> bool:
    return not (name.startswith(("/", ".")) or name.count("/") > 1 or Path(name).exists())


def _own_folder(name: str, revision: str | None) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if not _is_hub_name(name):
        raise UserError(f"The model {name} is not a folder, nor a Hub name such as google-bert/bert-base-chinese.")
    for weights in WEIGHT_FILES:
        folder = _download(name, revision, weights)
        if any(folder.glob(weights)):
            return folder
    if adapters.is_adapter(folder):
        return _download(name, revision, f"{adapters.WEIGHTS}.*", adapters.HEAD)
    # Other people's graphs take other inputs, so only one that mrc-ds exported is worth downloading.
    if (config := folder / "config.json").exists() and "mrc_ds" in read_stored_json(config):
        folder = _download(name, revision, _EXPORTED_GRAPH)
        if any(folder.glob(_EXPORTED_GRAPH)):
            return folder
    raise UserError(f"The model {name} has no PyTorch weights, and is not an ONNX export of mrc-ds.")


def _download(name: str, revision: str | None, *weights: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        """Only on a terminal, and only once there proves to be something to wait for."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1, "disable": options.get("disable") or not bars_shown()})

    def snapshot(*patterns: str) -> Path:
        chosen: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": ["*/*"]}
        return Path(snapshot_download(name, revision=revision, tqdm_class=Bar, **chosen))

    try:
        try:
            return snapshot(*_SMALL_FILES, *weights, _CARD)
        except LocalEntryNotFoundError:  # The Hub is out of reach, and the cache may hold all but the card.
            return snapshot(*_SMALL_FILES, *weights)
    except Exception as error:  # the Hub client passes on its HTTP library's errors, which share no base
        raise UserError(f"The model {name} is not a folder, and the Hub did not give it: {first_line(error)}") from None


def folder_if_here(name: str, revision: str | None = None) -> Path | None:
    """The model's folder, if nothing of its weights is left to download. It never asks the Hub."""
    from huggingface_hub import try_to_load_from_cache

    if not _is_hub_name(name):
        return Path(name) if Path(name).is_dir() else None
    with suppress(ValueError):  # a name that the Hub would not take
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(config).parent if weight_files(Path(config).parent) else None
    return None


def size_on_hub(name: str, revision: str | None = None) -> tuple[int, int | None] | None:
    """The bytes that `model_folder` would download, and the number of weights if the Hub has counted them.

    This reads only the model's listing. None if the Hub does not give that.
    """
    from huggingface_hub import HfApi

    if not _is_hub_name(name):
        return None
    try:
        listing = HfApi().model_info(name, revision=revision, files_metadata=True, timeout=10)
    except Exception:  # the Hub client passes on its HTTP library's errors, which share no base
        return None
    sizes = {file.rfilename: file.size or 0 for file in listing.siblings or () if "/" not in file.rfilename}
    for weights in WEIGHT_FILES:
        if fnmatch.filter(sizes, weights):
            wanted = {file for pattern in (*_SMALL_FILES, weights) for file in fnmatch.filter(sizes, pattern)}
            return sum(sizes[file] for file in wanted), listing.safetensors.total if listing.safetensors else None
    return None


def shared_model_folder(name: str, revision: str | None = None) -> Path:
    """The same for all ranks together. Only rank 0 asks the Hub, unless a node cannot see its cache."""
    folder = ranks.on_main(lambda: model_folder(name, revision))
    return ranks.on_all(lambda: folder if folder.is_dir() else model_folder(name, revision))[ranks.rank()]
