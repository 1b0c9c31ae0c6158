"""One W&B run per job, from rank 0. It never prompts, and nothing that goes wrong in it stops training.

W&B gets numbers and settings. Users' text reaches it only under --log_predictions, whether online or offline.
"""

import logging
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.outputs.answer import Answer
from mrc_ds.runs import keys
from mrc_ds.scoring.error_types import error_type
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import Results
from mrc_ds.settings.groups import Settings
from mrc_ds.system import ranks

log = logging.getLogger(__name__)

DEFAULT_PROJECT = "mrc-ds"
_TABLE_ROWS = 2000
_CONTEXT_CHARACTERS = 80
# Left to itself, W&B collects all of this. An account's own preferences can turn on the saving of code.
_COLLECT_NOTHING: dict[str, Any] = {
    "console": "off",  # our warnings and errors quote the data
    "save_code": False,  # the calling script or notebook, and the uncommitted changes of its repository
    "disable_code": True,
    "disable_git": True,  # the repository's address and commit
    "label_disable": True,  # comments at the top of the calling script
    "x_disable_meta": True,  # the command line, the user's name and address, and Slurm's variables
    "x_save_requirements": False,  # the installed packages
    "host": "",
}


class ChainPlace(NamedTuple):
    """Where a run stands in a chain."""

    group: str
    steps_before: int
    earlier_wandb_id: str | None


def _wandb_settings() -> Any:
    """What W&B has read from the environment and from the files that `wandb login` and `wandb offline` write."""
    from wandb.sdk import wandb_setup

    # W&B's own crash reports go to its makers and quote the error, which may quote anything.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    return wandb_setup.singleton().settings


def has_login() -> bool:
    """Whether W&B finds credentials for its server. Unlike `wandb.login`, it writes no file and works offline."""
    from wandb.errors import AuthenticationError
    from wandb.sdk.lib import wbauth

    host = _wandb_settings().base_url
    try:
        return bool(wbauth.authenticate_session(host=host, source="mrc-ds", prompt=False, update_session=False))
    except AuthenticationError:  # its text may quote the key
        log.warning("W&B's credentials are malformed. Check WANDB_API_KEY, or run `wandb login --relogin`.")
        return False


def wandb_mode() -> str:
    """The mode that the user has chosen, or `offline` where that would need a login and there is none."""
    if os.environ.get("WANDB_MODE") == "disabled":  # spares importing W&B
        return "disabled"
    mode: str = _wandb_settings().mode
    if mode == "disabled":
        return mode
    return "offline" if mode in ("offline", "dryrun") or not has_login() else mode


class Tracker:
    def __init__(self, settings: Settings, run_id: str, chain: ChainPlace | None) -> None:
        self._run: Any = None
        self._chain, self._may_send_text = chain, settings.log_predictions
        self._warned = False
        mode = "disabled"
        if ranks.is_main():
            with self._harmless("read its settings"):
                mode = wandb_mode()
        if mode == "disabled":
            return
        for attempt in dict.fromkeys([mode, "offline"]):  # a compute node may have a login but no network
            with self._harmless("start"):
                if attempt != mode:
                    import_module("wandb").teardown()  # or the failed attempt would keep the run's id
                self._start(settings, run_id, attempt)
                break

    def _start(self, settings: Settings, run_id: str, mode: Any) -> None:
        import wandb

        folder, env = Path(settings.output_dir), os.environ
        self._run = wandb.init(
            id=run_id,
            project=_wandb_settings().project or DEFAULT_PROJECT,
            name=settings.run_name or env.get("WANDB_NAME") or folder.resolve().name,
            group=env.get("WANDB_RUN_GROUP") or (self._chain and self._chain.group),
            dir=env.get("WANDB_DIR", folder),
            config=asdict(settings) | {"ranks": ranks.size()},
            mode=mode,
            resume="allow",  # offline too, or each restart would be uploaded as a history that begins again
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True, init_timeout=float(env.get("WANDB_INIT_TIMEOUT", 30)), **_COLLECT_NOTHING
            ),
        )
        self._run.define_metric("*", step_metric=keys.STEP)
        if mode == "offline":
            runs = Path(self._run.dir).resolve().parents[1]  # each restart adds a folder here
            log.info("W&B logs offline. To upload: %s", shlex.join(["wandb", "sync", str(runs)]))
        else:
            log.info("W&B: %s", self._run.url)

    @contextmanager
    def _harmless(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its text may quote the API key, so only its kind is shown
            if not self._warned:
                log.warning(
                    "W&B failed to %s (%s). Training goes on, and log.jsonl is whole.", doing, type(error).__name__
                )
            self._warned = True

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if self._run:
            steps = {keys.STEP: step, keys.CHAIN_STEP: step + (self._chain.steps_before if self._chain else 0)}
            with self._harmless("log"):
                self._run.log({key: value for key, value in values.items() if value is not None} | steps)

    def log_scores(self, step: int, metrics: Mapping[str, Any], set_name: str | None) -> None:
        scores = {keys.evaluation(name, set_name): metrics[name] for name in ("exact_match", "f1") if name in metrics}
        if scores:
            self.log(step, scores)

    def log_predictions(self, step: int, results: Results, scorer: Scorer) -> None:
        if not self._run or not self._may_send_text:
            return
        import wandb

        rows = []
        for example, parts in zip(results.examples[:_TABLE_ROWS], results.decoded.parts, strict=False):
            score, given = scorer.score(example, results.predictions[example.id]), "; ".join(p.text for p in parts)
            gold = " | ".join(dict.fromkeys("; ".join(part.text for part in own) for own in example.answers))
            in_context = " … ".join(_in_context(example.context, part) for part in parts)
            kind = error_type(example, parts, score)
            rows.append([example.id, example.question, given, gold, in_context, score.f1, kind])
        with self._harmless("log the predictions"):
            columns: Any = ["id", "question", "prediction", "answers", "in_context", "f1", "error_type"]
            self.log(step, {keys.PREDICTIONS: wandb.Table(columns=columns, data=rows)})

    def log_model(self, folder: Path) -> None:
        """With WANDB_LOG_MODEL set, as in transformers. Each stage's model names the one that it started from."""
        if not self._run or os.environ.get("WANDB_LOG_MODEL", "false").lower() in ("", "false", "0"):
            return
        import wandb

        earlier = f"model-{self._chain.earlier_wandb_id}" if self._chain and self._chain.earlier_wandb_id else None
        with self._harmless("log the model"):
            artifact = wandb.Artifact(f"model-{self._run.id}", type="model", metadata={"started_from": earlier})
            artifact.add_dir(str(folder))
            self._run.log_artifact(artifact)
            if earlier and not self._run.offline:  # only a server can draw the link
                self._run.use_artifact(f"{earlier}:latest")

    def finish(self, failed: bool) -> None:
        if self._run:
            with self._harmless("finish"):
                self._run.finish(exit_code=int(failed))


def _in_context(passage: str, answer: Answer) -> str:
    start, end = max(answer.start, 0), max(answer.end, 0)
    before, after = passage[max(start - _CONTEXT_CHARACTERS, 0) : start], passage[end : end + _CONTEXT_CHARACTERS]
    return f"{before}⟦{answer.text}⟧{after}"
