"""Where caches and shipped files are."""

import os
import shutil
import socket
from pathlib import Path

from mrc_ds.system import launchers

_PACKAGE = Path(__file__).resolve().parent.parent
_CACHES = {
    "HF_HUB_CACHE": "hub",
    "HF_DATASETS_CACHE": "datasets",
    "HF_XET_CACHE": "xet",
    "TORCH_EXTENSIONS_DIR": "builds",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "WANDB_CACHE_DIR": "wandb",
    "WANDB_DATA_DIR": "wandb-staging",
}


def cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MRC_CACHE") or home / "mrc-ds").expanduser()


def place_caches() -> None:
    """Moves under $MRC_CACHE every cache that the user has not placed. The libraries read these as they load."""
    if not os.environ.get("MRC_CACHE"):
        return
    for variable, folder in _CACHES.items():
        # HF_HOME itself stays where it is, as it holds the user's login.
        if not (variable.startswith("HF_") and "HF_HOME" in os.environ):
            os.environ.setdefault(variable, str(cache_root() / folder))
    # Triton replaces files that another process may be reading, which fails on a network disk. So each rank
    # gets a folder of its own, even if it has inherited that of the command that started it.
    triton = cache_root() / "triton"
    if Path(os.environ.get("TRITON_CACHE_DIR", triton)).is_relative_to(triton):
        os.environ["TRITON_CACHE_DIR"] = str(triton / f"{socket.gethostname()}-{launchers.place().rank}")


def shipped(folder: str) -> Path:
    """`ds_configs`, `recipes`, `slurm` or `sweeps`: inside an installed wheel, or at the top of a checkout."""
    installed = _PACKAGE / "shipped" / folder
    return installed if installed.is_dir() else _PACKAGE.parent / folder


def copy_shipped(target: Path) -> str:
    """Copies them for editing, but never over a file that is there. Returns what it did."""
    written, kept = 0, []
    for folder in ("ds_configs", "recipes", "slurm", "sweeps"):
        for source in sorted(shipped(folder).rglob("*.*")):
            copy = target / folder / source.relative_to(shipped(folder))
            if copy.exists():
                kept += [str(copy)] * (copy.read_bytes() != source.read_bytes())
            else:
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, copy)
                written += 1
    return f"Wrote {written} files to {target}." + "".join(f"\nKept your {path}." for path in kept)


def sample_folder() -> Path:
    return _PACKAGE / "sample"
