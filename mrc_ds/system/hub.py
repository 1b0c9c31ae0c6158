"""A model's name as a local folder, downloaded from the Hugging Face Hub if need be."""

from pathlib import Path

from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError, first_line

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.py"]
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def model_folder(name: str, revision: str | None = None) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")) or name.count("/") > 1 or Path(name).exists():
        raise UserError(f"The model {name} is not a folder, nor a Hub name such as google-bert/bert-base-chinese.")
    from huggingface_hub import snapshot_download

    for weights in _WEIGHTS:
        try:
            found = snapshot_download(
                name,
                revision=revision,
                allow_patterns=[*_SMALL_FILES, weights],
                ignore_patterns=["*/*"],
            )
        except Exception as error:  # the Hub client passes on its HTTP library's errors, which share no base
            raise UserError(
                f"The model {name} is not a folder, and the Hub did not give it: {first_line(error)}"
            ) from None
        if any(Path(found).glob(weights)):
            return Path(found)
    raise UserError(f"The model {name} has no PyTorch weights.")


def shared_model_folder(name: str, revision: str | None = None) -> Path:
    """The same for all ranks together. Only rank 0 asks the Hub, unless a node cannot see its cache."""
    folder = ranks.on_main(lambda: model_folder(name, revision))
    return ranks.on_all(lambda: folder if folder.is_dir() else model_folder(name, revision))[ranks.rank()]
