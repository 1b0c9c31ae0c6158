"""Python code as an input: users' classes, named as `package.module:Class`, and digests of our own source."""

import importlib
import os
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from mrc_ds.system.errors import UserError
from mrc_ds.system.files import file_digest


def import_class(path: str, what: str) -> Any:
    """From an installed package, or else from the current folder. `what` says what it is, for the error."""
    module, _, name = path.partition(":")
    if os.getcwd() not in sys.path and module not in sys.modules and _files_of(module, [os.getcwd()]):
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"The {what} {path} cannot be imported: {error}.") from None


def code_files(paths: Iterable[str]) -> list[Path]:
    """The files that importing these classes would run first. Finding them runs none."""
    return [file for path in paths for file in _files_of(path.partition(":")[0], [*sys.path, os.getcwd()])]


def _files_of(module: str, places: list[str]) -> list[Path]:
    """That of each package on the way to the module, and its own."""
    importlib.invalidate_caches()
    files = []
    for part in module.split("."):
        found = PathFinder.find_spec(part, places)
        if found is None:
            break
        files += [Path(found.origin)] if found.origin else []
        places = [folder for place in places if os.path.isdir(folder := os.path.join(place, part))]
    return files


def source_digests(*modules: ModuleType) -> list[str]:
    """For a cache that holds only for the code that filled it. A package stands for all the source below it."""
    files: list[Path] = []
    for module in modules:
        own = Path(str(module.__file__))
        files += sorted(own.parent.rglob("*")) if own.name == "__init__.py" else [own]
    return [file_digest(file) for file in files if file.suffix in (".py", ".cu")]
