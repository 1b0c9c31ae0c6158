"""What `mrc_ds/run_qa.py` does: it logs the equal commands of ours, and runs them."""

import logging
import os
import re
import shlex
from pathlib import Path
from typing import Any

from mrc_ds.cli.arguments import NO_VALUE, split
from mrc_ds.cli.dispatch import dispatch, run_program
from mrc_ds.cli.run_qa_flags import IDLE, OTHERS, RUN_QA_SWITCHES, SAME, translate_flags
from mrc_ds.runs.folder import RunFolder
from mrc_ds.system import ranks
from mrc_ds.system.errors import UserError
from mrc_ds.system.hub import model_folder
from mrc_ds.system.text import read_text
from mrc_ds.system.values import json_object

log = logging.getLogger(__name__)

_FOR_PREDICT = (
    *("model_revision", "trust_remote_code", "per_device_eval_batch_size", "precision", "metric", "max_seq_length"),
    *("max_question_length", "doc_stride", "n_best_size", "max_answer_length"),
)


def main(argv: list[str] | None = None) -> None:
    run_program(_run, argv)


def _run(words: list[str]) -> None:
    if "--help" in words or "-h" in words:
        print(
            "Takes these flags of run_qa.py, or one JSON file of them:", *sorted([*SAME, *OTHERS, *IDLE]), sep="\n  --"
        )
        return
    settings, given = translate_flags(_flags(words), ranks.size())
    if not set(given["report_to"]) - {"none"}:
        os.environ["WANDB_MODE"] = "disabled"
    if given["use_cpu"] or given["no_cuda"]:
        os.environ["DS_ACCELERATOR"] = "cpu"
    if given["cache_dir"]:
        os.environ["HF_HUB_CACHE"] = os.environ["HF_DATASETS_CACHE"] = given["cache_dir"]
    start = RunFolder(Path(settings["model_name_or_path"]))
    if start.has_begun():  # there, the model lies in the output folder itself
        settings["model_name_or_path"] = str(start.model)
    for command in [_training(settings, given)] if given["do_train"] else _predicting(settings, given):
        log.info("This is: %s", shlex.join(["mrc-ds", *command]))
        dispatch(command)


def _flags(words: list[str]) -> dict[str, Any]:
    if len(words) == 1 and words[0].endswith(".json"):
        stored = json_object(read_text(Path(words[0])), words[0])
        return {name: value for name, value in stored.items() if value is not None and name != "local_rank"}
    negated = {f"--no_{name}": f"--{name}=false" for name in RUN_QA_SWITCHES}
    stray, flags = split([negated.get(word, word) for word in words], RUN_QA_SWITCHES)
    if stray and "report_to" in flags:  # it takes a list
        stray, flags["report_to"] = [], ",".join([flags["report_to"], *stray])
    if stray:
        raise UserError(f"run_qa.py does not expect {stray[0]!r}. A flag starts with --.")
    return {name: "" if value == NO_VALUE else value for name, value in flags.items()}


def _as_flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name}={str(value).lower() if isinstance(value, bool) else value}" for name, value in settings.items()]


def _training(settings: dict[str, Any], given: dict[str, Any]) -> list[str]:
    from mrc_ds.data.windows.tokens import load_tokenizer, lower_cases
    from mrc_ds.training.checkpoints.resume import set_aside
    from mrc_ds.training.checkpoints.store import Checkpoints

    run, wanted = RunFolder(Path(settings["output_dir"])), given["resume_from_checkpoint"] or "false"
    if wanted.lower() != "false":
        newest = Checkpoints(run.checkpoints).steps()[:1]
        named = re.fullmatch(r"(?:checkpoint|step)-(\d+)", Path(wanted).name)
        here = Path(wanted).resolve().is_relative_to(run.path.resolve())
        if not newest or not (wanted.lower() == "true" or (named and here and [int(named[1])] == newest)):
            has = f"That is {Checkpoints(run.checkpoints).path(newest[0])}" if newest else "It has none"
            raise UserError(f"--resume_from_checkpoint: only the newest checkpoint in {run.path} can resume. {has}.")
    elif given["overwrite_output_dir"]:
        ranks.join(settings.get("ddp_timeout", ranks.DEFAULT_TIMEOUT))
        ranks.on_main(lambda: set_aside(run, settings["model_name_or_path"]))
    folder = model_folder(settings["model_name_or_path"], settings.get("model_revision"))
    casing = lower_cases(load_tokenizer(folder, settings.get("trust_remote_code", False)))  # it never changes that
    return ["train", *_as_flags(settings | {"do_lower_case": casing})]


def _predicting(settings: dict[str, Any], given: dict[str, Any]) -> list[list[str]]:
    shared = {name: settings[name] for name in _FOR_PREDICT if name in settings}
    if given["version_2_with_negative"]:
        shared["null_score_diff_threshold"] = settings.get("null_score_diff_threshold", 0.0)
    commands = []
    for part, limit in (("validation", settings.get("max_eval_samples")), ("test", None)):
        if data := settings.get(f"{part}_file"):
            own = {"output_dir": Path(settings["output_dir"], "predict", part)}
            flags = shared | own | ({"max_eval_samples": limit} if limit else {})
            commands.append(["predict", settings["model_name_or_path"], data, *_as_flags(flags)])
    return commands
