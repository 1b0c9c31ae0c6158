"""DeepSpeed's checkpoints are pickles, which it loads with no restriction. This keeps them from running code."""

from collections.abc import Iterable
from pathlib import Path

import torch

from mrc_ds.system.errors import UserError, first_line

# All that DeepSpeed's files name beyond tensors and plain containers. None of it runs anything when it is unpickled.
_HARMLESS = {
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleConfig",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleProfile",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
}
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
        except OSError:
            raise
        except Exception as error:  # the reader raises many kinds for what torch.save would not have written
            raise UserError(
                f"{file} cannot be checked for code that it would run: {first_line(error)}\n"
                "To load it all the same, pass --trust_remote_code."
            ) from None
        if named:
            raise UserError(f"{file} is a pickle that would call {min(named)}. To let it, pass --trust_remote_code.")
