"""The parts of the package whose libraries are not installed with it."""

from importlib.util import find_spec

from mrc_ds.system.errors import UserError


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise UserError(f"This needs {module}, which is not installed. Run: pip install 'mrc-ds[{extra}]'")
