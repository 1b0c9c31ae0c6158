"""The defaults that follow from the starting model: its head, what it can answer, and a learning rate that suits it."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from mrc_ds.encoders.decoders import is_decoder
from mrc_ds.modeling.abstention import trained_to_abstain
from mrc_ds.modeling.builder import ModelFolder
from mrc_ds.modeling.trust import check_code
from mrc_ds.modeling.weights import StoredWeights
from mrc_ds.runs import migrations
from mrc_ds.runs.folder import RunFolder
from mrc_ds.settings.groups import ABILITIES, Settings
from mrc_ds.settings.head import AUTO
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder
from mrc_ds.system.logs import quietly
from mrc_ds.training.plan import rate_for, with_kept_settings

log = logging.getLogger(__name__)

_BERTS_WEIGHTS = 0.036  # the root mean square of the linear layers for which the usual rates were found
_DECODERS_RATE = 7.5e-5  # at that size. A decoder has more to learn than an encoder: to read in both directions
_MATRICES_READ = 16


def with_model_defaults(settings: Settings) -> Settings:
    """This may download the model, so only one rank calls it. `resolve` then fills in what is left."""
    run, settings = RunFolder(Path(settings.output_dir)), with_kept_settings(settings)
    stored = run.stored_choices() if run.has_work() else {}
    # The model of an earlier release's run has what its data called for, and nothing of its starting model's.
    names = ["head", "learning_rate", *(() if migrations.is_earlier_run(stored) else ABILITIES)]
    left = [name for name in names if getattr(settings, name) in (None, AUTO)]
    if not left:
        return settings
    try:
        path = model_folder(settings.model_name_or_path, stored.get("model_commit", settings.model_revision))
        start = ModelFolder.open(path, settings.trust_remote_code, with_conventions=False)
    except UserError:
        if not stored:
            raise
        kept = {name: stored[name] for name in left}  # a finished run needs its start no more
        return replace(settings, **kept, outputs=settings.outputs or stored.get("outputs", ()))
    found = _of_reader(settings, start)
    if "learning_rate" in left and is_decoder(start.config):
        rate = rate_for(settings, otherwise=_DECODERS_RATE)
        found["learning_rate"] = float(f"{rate * _size_of_weights(path) / _BERTS_WEIGHTS:.2g}")
    found = {name: value for name, value in found.items() if name in left and value}
    if "head" in found and start.spec:
        if not settings.trust_remote_code:
            check_code(start.spec.users_code, path, from_hub=not Path(settings.model_name_or_path).is_dir())
        found["head_options"] = start.spec.head.head_options | settings.head_options
        found["outputs"] = settings.outputs or start.spec.outputs
    return replace(settings, **found)


def _of_reader(settings: Settings, start: ModelFolder) -> dict[str, Any]:
    """Empty for a model that has not been trained to answer."""
    if start.spec:
        return {"head": start.spec.head.head} | {name: getattr(start.spec, own) for name, own in ABILITIES.items()}
    if not start.is_transformers_reader:
        return {}
    with quietly():
        return {"head": "span", "can_abstain": trained_to_abstain(settings.model_name_or_path, start.path)}


def _size_of_weights(folder: Path) -> float:
    """The root mean square of some of the layers' matrices.

    Adam's steps do not grow with the weights, so larger weights need a higher rate to change as much. Encoders are
    all much like BERT in this, but decoders differ tenfold.
    """
    weights = StoredWeights(folder, [], {}, safetensors_only=False)
    names = sorted(name for name in weights if re.search(r"\.\d+\.(?!.*(norm|ln_)).*weight$", name))
    chosen = dict.fromkeys(names[number * len(names) // _MATRICES_READ] for number in range(_MATRICES_READ) if names)
    squares = [float(weight.float().square().mean()) for name in chosen if (weight := weights[name]).dim() > 1]
    return float((sum(squares) / len(squares)) ** 0.5) if squares else _BERTS_WEIGHTS
