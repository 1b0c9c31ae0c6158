"""The flags of the `run_qa.py` example of transformers, as ours. Nothing here reads a model or writes a file."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from mrc_ds.settings.flags import FIELDS, SWITCHES
from mrc_ds.settings.schema import checked_value
from mrc_ds.system.errors import UserError, suggest
from mrc_ds.system.values import convert

Strategy = Literal["no", "steps", "epoch"]

# Flags that mean here what they mean there, with that script's defaults.
SAME: dict[str, Any] = {
    **dict.fromkeys(("model_name_or_path", "model_revision", "trust_remote_code", "output_dir", "run_name")),
    **dict.fromkeys(("dataset_name", "dataset_config_name", "train_file", "validation_file", "test_file")),
    **dict.fromkeys(("max_train_samples", "max_eval_samples", "adam_beta1", "adam_beta2", "adam_epsilon")),
    **dict.fromkeys(("deepspeed", "ddp_timeout", "gradient_checkpointing", "torch_compile", "load_best_model_at_end")),
    **dict.fromkeys(("metric_for_best_model", "weight_decay", "max_grad_norm", "seed", "lr_scheduler_type")),
    **dict.fromkeys(("n_best_size", "doc_stride", "null_score_diff_threshold")),
    "max_seq_length": 384,
    "max_answer_length": 30,
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 8,
    "learning_rate": 5e-5,
    "num_train_epochs": 3,
    "logging_steps": 500,
}
# Flags that are translated below, with their types and defaults.
OTHERS: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(("do_train", "do_eval", "do_predict", "version_2_with_negative", "fp16", "bf16"), (bool, False)),
    **dict.fromkeys(("overwrite_output_dir", "use_cpu", "no_cuda", "push_to_hub"), (bool, False)),
    **dict.fromkeys(("resume_from_checkpoint", "cache_dir", "tokenizer_name", "config_name"), (str | None, None)),
    **dict.fromkeys(("eval_steps", "save_total_limit", "data_seed"), (int | None, None)),
    "gradient_accumulation_steps": (int, 1),
    "max_steps": (int, -1),
    "warmup_steps": (float, 0.0),
    "warmup_ratio": (float, 0.0),
    "eval_strategy": (Strategy, "no"),
    "save_strategy": (Strategy, "steps"),
    "logging_strategy": (Literal["no", "steps"], "steps"),
    "save_steps": (int, 500),
    "greater_is_better": (bool, True),
    "optim": (Literal["adamw_torch", "adamw_torch_fused"], "adamw_torch"),
    "report_to": (tuple[Literal["none", "wandb", "all"], ...], ()),
}
# These change no result there, and have nothing to do here.
IDLE_SWITCHES = (
    *("pad_to_max_length", "overwrite_cache", "disable_tqdm", "logging_first_step", "save_safetensors"),
    *("remove_unused_columns", "dataloader_pin_memory", "ddp_find_unused_parameters", "skip_memory_metrics"),
)
IDLE = (*IDLE_SWITCHES, "preprocessing_num_workers", "dataloader_num_workers", "logging_dir", "log_level")
RUN_QA_SWITCHES = {*IDLE_SWITCHES, *(SWITCHES & set(SAME)), *(n for n, (kind, _) in OTHERS.items() if kind is bool)}
_NO_LIMIT = 10**6


class Translated(NamedTuple):
    settings: dict[str, Any]  # ours, as flags
    given: dict[str, Any]  # each of OTHERS


def translate_flags(flags: Mapping[str, Any], ranks: int) -> Translated:
    """Refuses all that it cannot honour, in one message."""
    flags = {"eval_strategy" if name == "evaluation_strategy" else name: value for name, value in flags.items()}
    faults, values = [], SAME | {name: default for name, (_, default) in OTHERS.items()}
    for name, value in flags.items():
        try:
            if name in SAME:
                checked_value(FIELDS[name], value)
                values[name] = convert(value, str if "path" in FIELDS[name].metadata else FIELDS[name].type, name)
            elif name in OTHERS:
                values[name] = convert(value, OTHERS[name][0], f"--{name}")
            elif name not in IDLE:
                advice = (
                    " Set HF_TOKEN in the environment." if "token" in name else suggest(name, [*SAME, *OTHERS], "--")
                )
                faults.append(f"--{name} cannot be honoured.{advice}")
        except UserError as error:
            faults.append(str(error))
    if faults := faults + _contradictions(values):
        raise UserError("\n".join(faults))
    settings = {name: values[name] for name in SAME} | _training(values, ranks) | _schedules(values)
    given = {name: values[name] for name in OTHERS}
    return Translated({name: value for name, value in settings.items() if value is not None}, given)


def _validates(values: Mapping[str, Any]) -> bool:
    return bool(values["do_eval"] or values["eval_strategy"] != "no")


def _contradictions(values: Mapping[str, Any]) -> list[str]:
    own_parts = [values[name] in (None, values["model_name_or_path"]) for name in ("tokenizer_name", "config_name")]
    faults = {
        "--model_name_or_path and --output_dir are required.": not (
            values["model_name_or_path"] and values["output_dir"]
        ),
        "There is nothing to do. Pass --do_train, --do_eval or --do_predict.": not (
            values["do_train"] or _validates(values) or values["do_predict"]
        ),
        "--do_eval needs --validation_file, or --dataset_name with --do_train.": (
            _validates(values) and not values["validation_file"] and not (values["dataset_name"] and values["do_train"])
        ),
        "--do_predict needs --test_file.": values["do_predict"] and not values["test_file"],
        "--fp16 and --bf16 contradict each other.": values["fp16"] and values["bf16"],
        "--gradient_accumulation_steps must be at least 1.": values["gradient_accumulation_steps"] < 1,
        "--tokenizer_name and --config_name must be those of --model_name_or_path.": not all(own_parts),
        "--data_seed must be --seed.": values["data_seed"]
        not in (None, 42 if values["seed"] is None else values["seed"]),
        "--greater_is_better must be true, as it is for f1 and exact_match.": not values["greater_is_better"],
        "--push_to_hub cannot be honoured. Upload the run's model/ with `hf upload`.": values["push_to_hub"],
        "--load_best_model_at_end needs --eval_strategy, and --metric_for_best_model f1 or exact_match.": (
            values["load_best_model_at_end"]
            and (values["eval_strategy"] == "no" or not values["metric_for_best_model"])
        ),
    }
    return [message for message, found in faults.items() if found]


def _training(values: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    warmup = values["warmup_steps"] or values["warmup_ratio"]  # below 1, the steps are a share too
    in_steps = values["warmup_steps"] >= 1
    return {
        "head": "span",
        "metric": "squad",
        "batch_size": values["per_device_train_batch_size"] * values["gradient_accumulation_steps"] * ranks,
        "max_steps": values["max_steps"] if values["max_steps"] > 0 else None,
        **({"warmup_steps": int(warmup)} if in_steps else {"warmup_ratio": warmup}),
        "precision": "fp16" if values["fp16"] else "bf16" if values["bf16"] else "fp32",
        "can_abstain": values["version_2_with_negative"],
        "blank_is_no_answer": values["version_2_with_negative"] or None,
        "max_question_length": values["max_seq_length"],  # it cuts no question
        "train_file": None if values["dataset_name"] else values["train_file"],
        "validation_file": values["validation_file"] if _validates(values) else None,
        "test_file": values["test_file"] if values["do_predict"] else None,
    }


def _schedules(values: Mapping[str, Any]) -> dict[str, Any]:
    evaluating, saving = values["eval_strategy"], values["save_strategy"]
    return {
        "logging_steps": values["logging_steps"] if values["logging_strategy"] == "steps" else _NO_LIMIT,
        "eval_steps": (values["eval_steps"] or values["logging_steps"]) if evaluating == "steps" else None,
        "eval_epochs": 1 if evaluating == "epoch" else None,
        "save_steps": values["save_steps"] if saving == "steps" else None,
        "save_epochs": 1 if saving == "epoch" else None,
        "save_total_limit": (values["save_total_limit"] or _NO_LIMIT) if saving != "no" else None,
        "keep_checkpoints": saving != "no" or None,
    }
