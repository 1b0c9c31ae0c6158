"""DeepSpeed's part of a checkpoint: checking it, converting it, and reading the weights in it.

Its files are pickles, which it loads with no restriction. So they are checked first, to keep them from running code.
"""

import os
import pickle
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import redirect_stderr, redirect_stdout
from enum import Enum, EnumType
from pathlib import Path
from typing import Any, cast

import torch

from mrc_ds.system.errors import UserError, first_line
from mrc_ds.system.files import remove

# All that DeepSpeed's files name beyond tensors and plain containers. None of it runs anything when it is unpickled.
_HARMLESS = {
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleConfig",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleProfile",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
}
# Some releases of Python, such as Debian 12's 3.11.2, pickle a member of an enum as a call of this.
_GETATTR = "builtins.getattr"
# DeepSpeed finds a file by its ending, and when it converts a checkpoint also by its beginning, in any subfolder.
_ENDING = ".pt"
_BEGINNINGS = ("mp_rank_", "layer_", "zero_pp_rank_", "bf16_zero_pp_rank_", "fp16_zero_pp_rank_")


def pickles_in(checkpoint: Path) -> list[Path]:
    """Every file that DeepSpeed may load, whether or not the checkpoint's `state.json` lists it."""
    # Its patterns match no hidden file, such as those that macOS leaves beside each copy.
    files = (path for path in checkpoint.rglob("[!.]*") if path.is_file())
    return sorted(file for file in files if file.name.endswith(_ENDING) or file.name.startswith(_BEGINNINGS))


def refuse_code(files: Iterable[Path]) -> None:
    """Reads which functions and classes each pickle names, without loading it."""
    for file in files:
        try:
            named = set(torch.serialization.get_unsafe_globals_in_checkpoint(file)) - _HARMLESS
            if named == {_GETATTR} and _only_looks_up_enums(file):
                continue
        except OSError:
            raise
        except Exception as error:  # the reader raises many kinds for what torch.save would not have written
            raise UserError(
                f"{file} cannot be checked for code that it would run: {first_line(error)}\n"
                "To load it all the same, pass --trust_remote_code."
            ) from None
        if named:
            raise UserError(f"{file} is a pickle that would call {min(named)}. To let it, pass --trust_remote_code.")


def _only_looks_up_enums(file: Path) -> bool:
    """`getattr` could reach any code, so this loads the file with a stand-in that gives only an enum's members."""

    def member(owner: Any, name: str) -> Enum:
        if not (isinstance(owner, EnumType) and name in owner.__members__):
            raise pickle.UnpicklingError(f"{name} is no member of an enum")
        return cast(Enum, owner[name])

    with redirect_stdout(sys.stderr):  # importing DeepSpeed prints
        allowed: list[Any] = [(pkgutil.resolve_name(name), name) for name in _HARMLESS]
    try:
        with torch.serialization.safe_globals([*allowed, (member, _GETATTR)]):
            torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        return False
    return True


def to_universal(source: Path, target: Path) -> None:
    """Into the format that loads on any number of ranks."""
    from deepspeed.checkpoint import aio_io, ds_to_universal

    # Else it would look for libaio by running the linker, which complains in the log where there is none, and where
    # there is one would build an op in the middle of a job.
    aio_io.available = lambda: False
    remove(target.parent)
    target.mkdir(parents=True)
    options = Namespace(
        input_folder=str(source),
        output_folder=str(target),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        ds_to_universal.main(options)


def parameter_names(checkpoint: Path) -> set[str]:
    with redirect_stdout(sys.stderr):
        return set(torch.load(min(checkpoint.glob("*model_states.pt")), "cpu", weights_only=False, mmap=True)["module"])


def weights_in(checkpoint: Path) -> dict[str, torch.Tensor]:
    """The whole model's parameters and buffers, with no engine."""
    with redirect_stdout(sys.stderr):
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        # This has all of them under ZeRO-0, and the frozen ones under ZeRO-1. The optimizer has the rest, in fp32.
        module = min(checkpoint.glob("*model_states.pt"))
        weights: dict[str, torch.Tensor] = torch.load(module, map_location="cpu", weights_only=False)["module"]
        if any(checkpoint.glob("*optim_states.pt")):
            weights.update(get_fp32_state_dict_from_zero_checkpoint(checkpoint.parent, checkpoint.name))
    return weights
