"""A trained model, ours or a transformers question-answering model, loaded to answer with torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.encoders.conventions import noted
from mrc_ds.modeling.abstention import trained_to_abstain
from mrc_ds.modeling.builder import DTYPES, ModelFolder, build_model, empty_encoder, moving_to
from mrc_ds.modeling.model import Model
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import AnswerSettings, Precision, WindowSettings
from mrc_ds.settings.head import HeadSettings
from mrc_ds.system import ranks
from mrc_ds.system.devices import has_bf16
from mrc_ds.system.errors import UserError
from mrc_ds.system.values import convert


def open_trained(
    name: str,
    path: Path,
    change: Callable[[ModelSpec], ModelSpec],
    *,
    device: Any,
    precision: Precision | None,
    trust_remote_code: bool,
    packed: bool,
) -> tuple[Model, TextTokenizer]:
    """`path` is the folder of the model `name`, and `change` applies the user's settings."""
    folder = ModelFolder.open(path, trust_remote_code)
    spec = change(folder.spec or _spec_of_transformers_model(name, folder))
    where = torch.device(device or ranks.device())
    dtype = answering_dtype(folder, where, precision)
    model, transfer = build_model(folder, spec, packed=packed, place=moving_to(where, dtype))
    if transfer.added and folder.is_transformers_reader:
        raise UserError(
            f"{name} is a {folder.config.architectures[0]}, which scores spans with layers of its own that mrc-ds "
            "cannot run. Its encoder can be trained with one of our heads."
        )
    if transfer.added:
        raise UserError(f"{name} is not a trained reader: it lacks {min(transfer.added)}. Train it first.")
    model.encoder.prepare_to_answer()
    # An XLNet that was exported for transformers has its own template again, and not ours.
    is_as_trained = folder.spec and not (folder.is_transformers_reader and noted(folder.config, "reads_passage_first"))
    tokenizer = TextTokenizer.saved_in(path) if is_as_trained else TextTokenizer.of(folder.tokenizer())
    return model.to(where, dtype), tokenizer


def answering_dtype(folder: ModelFolder, device: torch.device, precision: Precision | None) -> torch.dtype:
    """In which a model runs outside training, given the precision that the user has asked for, if any."""
    return DTYPES[convert(precision or _default_precision(folder, device), Precision, "precision")]


def _default_precision(folder: ModelFolder, device: torch.device) -> Precision:
    if device.type != "cuda":
        return "fp32"
    trained_in = folder.spec.precision if folder.spec else None
    if folder.may_overflow_fp16 and trained_in != "fp16":
        return "bf16" if has_bf16(device) else "fp32"
    return "fp16"


def _spec_of_transformers_model(name: str, folder: ModelFolder) -> ModelSpec:
    spec = ModelSpec(HeadSettings(head="span"), WindowSettings(max_seq_length=16), AnswerSettings(scoring="raw"))
    longest = empty_encoder(folder, spec)[0].max_length
    windows = WindowSettings(max_seq_length=min(longest or 512, 512))
    return replace(spec, windows=windows, abstains=trained_to_abstain(name, folder.path), foreign=True)
