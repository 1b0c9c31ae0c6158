"""Settings from layers of text: a YAML file, a recipe, flags. Names are checked before any value is used."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import MISSING, Field
from typing import Any, Literal, get_args, get_origin

from mrc_ds.settings.groups import Settings
from mrc_ds.settings.schema import Group
from mrc_ds.settings.shipped import HEAD_FIELDS, TECHNIQUE_FIELDS
from mrc_ds.system.errors import UserError, suggest
from mrc_ds.system.values import convert, options_of

FIELDS = Settings.declared() | HEAD_FIELDS | TECHNIQUE_FIELDS
SHORTHANDS = ("fp16", "bf16")
SWITCHES = {*SHORTHANDS, *(name for name, item in FIELDS.items() if bool in options_of(item.type))}

# The other common flags of the run_qa.py example of transformers.
_INSTEAD = {
    "do_train": "Training always runs: leave it out.",
    "do_eval": "Evaluation runs when there is a --validation_file: leave it out.",
    "do_predict": "Pass --test_file, or use `mrc-ds predict`.",
    "gradient_accumulation_steps": "Set the whole batch with --batch_size, and one pass with "
    "--per_device_train_batch_size.",
    "version_2_with_negative": "Unanswerable questions are found in the data: leave it out.",
    "overwrite_output_dir": "A run is never overwritten. Choose another --output_dir, or delete the folder.",
    "resume_from_checkpoint": "Run the same command again, and it resumes.",
    "pad_to_max_length": "Nothing is padded: leave it out.",
    "eval_strategy": "Use --eval_steps or --eval_epochs.",
    "evaluation_strategy": "Use --eval_steps or --eval_epochs.",
    "save_strategy": "Use --save_steps or --save_minutes.",
    "report_to": "W&B is always used. Set WANDB_MODE=disabled to turn it off.",
    "tokenizer_name": "The tokenizer comes from --model_name_or_path.",
    "config_name": "The configuration comes from --model_name_or_path.",
    "overwrite_cache": "The cache follows the content of the data: leave it out.",
    "preprocessing_num_workers": "The tokenizer already uses every core: leave it out.",
    "dataloader_num_workers": "Batches are prefetched by a thread: leave it out.",
    "max_predict_samples": "Use `mrc-ds predict --max_eval_samples`.",
    "push_to_hub": "Upload the run's model/ with `hf upload`.",
    "token": "Set HF_TOKEN in the environment, where it stays out of logs.",
    "hub_token": "Set HF_TOKEN in the environment, where it stays out of logs.",
}


def is_free(name: str) -> bool:
    """Whether a setting leaves the training as it is, and so may change when a run resumes."""
    return name in FIELDS and bool(FIELDS[name].metadata.get("free"))


def check_names(names: Iterable[str], origin: str | None = None, also_near: Iterable[str] = ()) -> None:
    """Refuses all the names that are no settings, at once. `origin` is the file that holds them, if any."""
    prefix, known, faults = "" if origin else "--", [*FIELDS, *also_near], []
    for name in names:
        subject = f"{origin}: the key {name}" if origin else f"--{name}"
        if name in _INSTEAD:
            faults.append(f"{subject} belongs to run_qa.py and is not used here. {_INSTEAD[name]}")
        elif name not in FIELDS and name not in SHORTHANDS:
            faults.append(f"{subject} is not a setting.{suggest(name, known, prefix)}")
    if any("run_qa.py" in fault for fault in faults) and not origin:
        faults.append("`python -m mrc_ds.run_qa` takes that script's command line as it is.")
    if faults:
        raise UserError("\n".join(faults))


def names_users_code(*layers: Mapping[str, Any]) -> bool:
    """Whether any has a user's head or technique, for all stages or as `STAGE.KEY`."""
    named = (layer[key] for layer in layers for key in layer if key.rpartition(".")[2] in ("head", "techniques"))
    return any(":" in str(classes) for classes in named)


def checked_layer(values: Mapping[str, Any], origin: str | None = None, users_code: bool = False) -> dict[str, Any]:
    """One layer of settings, with known names and values of the right types.

    A user's head or technique may declare any name, so with one, other names are checked once it has been imported.
    """
    users_code = users_code or names_users_code(values)
    strict = Settings.declared() if users_code else FIELDS
    waiting = {name: v for name, v in values.items() if users_code and name not in (*strict, *SHORTHANDS, *_INSTEAD)}
    check_names((name for name in values if name not in waiting), origin)
    label = f"{origin}: " if origin else "--"
    layer = waiting | {
        name: convert(v, strict[name].type, label + name) for name, v in values.items() if name in strict
    }
    for precision in SHORTHANDS:
        asked = precision in values and convert(values[precision], bool, label + precision)
        if asked and layer.setdefault("precision", precision) != precision:
            raise UserError(f"{label}{precision} contradicts the precision {layer['precision']}. Keep one of them.")
    if any(name in values for name in SHORTHANDS):
        layer.setdefault("precision", "fp32")  # `--fp16 false`
    if "doc_stride" in layer:
        layer.setdefault("doc_step", None)  # so that it overrides the step of a layer below
    return layer


def without_idle(values: Mapping[str, Any], switches: Container[str] = FIELDS) -> dict[str, Any]:
    """Without the settings that need one of `switches`, where that is off."""
    needs = {name: FIELDS[name].metadata.get("needs", "") for name in values if name in FIELDS}
    idle = {name for name, switch in needs.items() if switch in switches and not values.get(switch)}
    return {name: value for name, value in values.items() if name not in idle}


def describe(item: Field[Any]) -> tuple[str, str]:
    """A setting's default and help line, as `--help` and the docs show them."""
    default = "" if item.default in (MISSING, None, (), "") else str(item.default)
    kind = options_of(item.type)[0]
    choices = f" One of {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
    return default.lower() if kind is bool else default, item.metadata["help"] + choices


def help_text(groups: tuple[type[Group], ...]) -> str:
    lines = []
    for group in groups:
        lines.append(f"\n{(group.__doc__ or '').upper()}")
        for item in group.declared().values():
            default, line = describe(item)
            lines += [f"    --{item.name}" + (f" [{default}]" if default else ""), f"        {line}"]
    return "\n".join(lines)
