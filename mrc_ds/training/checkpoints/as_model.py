"""A checkpoint as a model folder, so that it can answer while its run goes on, or after it has failed."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mrc_ds.data.examples import Kind
from mrc_ds.modeling.builder import ModelFolder, build_model
from mrc_ds.modeling.frozen import frozen_base, frozen_weights
from mrc_ds.modeling.trust import check_run_code
from mrc_ds.modeling.writer import named_weights, save_model
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.settings.groups import Settings
from mrc_ds.system.cache import cache_root
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import file_digest
from mrc_ds.system.hub import model_folder
from mrc_ds.training.checkpoints.store import Checkpoint
from mrc_ds.training.data import read_sets
from mrc_ds.training.objective import Objective
from mrc_ds.training.plan import runs_packed, spec_for, starting_model, with_kept_settings
from mrc_ds.training.techniques.lookup import techniques_for, with_technique_settings
from mrc_ds.training.zero.files import pickles_in, refuse_code, weights_in


@contextmanager
def model_of_checkpoint(path: Path, trust_remote_code: bool) -> Iterator[Path]:
    """The folder lasts as long as the block."""
    checkpoint, run = Checkpoint.read(path), RunFolder(path.resolve().parent.parent)
    if not run.has_begun():
        raise UserError(f"{path} needs the folder of its run around it, for run.yaml.")
    settings, stored = Settings(**run.read_settings()), checkpoint.state.fingerprint
    if not trust_remote_code:
        check_run_code(settings, run)
    settings = with_technique_settings(replace(settings, trust_remote_code=trust_remote_code))
    trained = _weights(checkpoint, trust_remote_code)
    revision = stored.get("model_commit", settings.model_revision)
    start = starting_model(model_folder(settings.model_name_or_path, revision), settings, stored)
    spec = _spec_of(checkpoint, settings, start)
    techniques, packed = techniques_for(settings), runs_packed(settings, start, stored, resumes=True)
    changes = [technique.change_model for technique in techniques]
    model, _ = build_model(start, spec, fused=True, packed=packed, changes=changes, place=_empty_frozen)
    base = frozen_base(model)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in base:
            tensor.data = trained[name].to(tensor.dtype)
    checkpoint.restore(techniques)
    cache_root().mkdir(parents=True, exist_ok=True)
    weights = named_weights(model, lambda parameter: parameter if parameter.numel() else None)
    weights = Objective(model, techniques).finished(frozen_weights(start, model, stored, cache_root()) | weights)
    with tempfile.TemporaryDirectory(prefix="checkpoint-", dir=cache_root()) as scratch:
        tokenizer = start.tokenizer(settings.do_lower_case)
        save_model(Path(scratch, "model"), weights, spec, start, tokenizer, settings.model_name_or_path)
        del model, trained, techniques, changes, weights
        yield Path(scratch, "model")


def _spec_of(checkpoint: Checkpoint, settings: Settings, start: ModelFolder) -> ModelSpec:
    """Version 1 of a checkpoint does not store it."""
    if checkpoint.state.spec:
        return ModelSpec.from_stored(checkpoint.state.spec)
    abilities: dict[str, Any] = checkpoint.abilities()
    if "abstains" not in abilities:
        abilities["abstains"] = any(e.kind is Kind.NONE for e in read_sets(with_kept_settings(settings)).train)
    return replace(spec_for(settings, start.spec), **abilities)


def _empty_frozen(module: nn.Module) -> None:
    """A frozen base may be larger than the host's memory, and `frozen_weights` gives it without holding it."""
    for parameter in module.parameters(recurse=False):
        if not parameter.requires_grad:
            parameter.data = parameter.new_empty(0)


def _weights(checkpoint: Checkpoint, trust_remote_code: bool) -> dict[str, Tensor]:
    path, files = checkpoint.path, sorted(checkpoint.path.glob("*.pt"))
    if not checkpoint.files.keys() <= {str(file.relative_to(path)) for file in path.rglob("*")}:
        raise UserError(f"The checkpoint {path} is damaged: some of its files are missing.")
    for file in files:
        if file_digest(file) != checkpoint.files.get(file.name):
            raise UserError(f"The checkpoint {path} is damaged: {file.name} has changed since it was written.")
    if not trust_remote_code:
        refuse_code(pickles_in(path))
    return weights_in(path)
