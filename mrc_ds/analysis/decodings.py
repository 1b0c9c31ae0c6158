"""How a file of predictions was decoded, and what it would hold under another decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mrc_ds.data.examples import Example
from mrc_ds.runs.folder import ResultFolder
from mrc_ds.scoring.metrics import Prediction
from mrc_ds.scoring.results import RESULTS_FORMAT, StoredResults, is_in_result_folder, read_predictions
from mrc_ds.settings.groups import AnswerSettings
from mrc_ds.settings.schema import setting
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import read_journal


@dataclass(frozen=True, kw_only=True)
class Decoding(AnswerSettings):
    abstains: bool = setting(False, "Whether the no-answer threshold acts.")


@dataclass
class Predictions:
    """One run's answers by question id. `decoding` is None where nothing says how they were chosen."""

    path: Path
    texts: dict[str, Prediction]
    decoding: Decoding | None

    def __post_init__(self) -> None:
        if self.decoding and "combined" in self.folder.read_metrics():
            self.decoding = None  # its runs were decoded before they voted, and that cannot be done again

    @classmethod
    def read(cls, path: Path, examples: Sequence[Example]) -> "Predictions":
        """A result folder and the predictions.json inside it are the same thing."""
        texts = read_predictions(path, examples)
        folder = ResultFolder(path if path.is_dir() else path.resolve().parent)
        return cls(path, texts, _stored_decoding(folder, texts) if is_in_result_folder(path) else None)

    @cached_property
    def _saved(self) -> StoredResults:
        return StoredResults.open(self.folder.path)

    @property
    def folder(self) -> ResultFolder:
        return ResultFolder(self.path if self.path.is_dir() else self.path.resolve().parent)

    @property
    def seen_in_training(self) -> int:
        """How many of the questions that its folder scores were also in its model's training data."""
        metrics = self.folder.read_metrics() if is_in_result_folder(self.path) else {}
        return int(metrics.get("seen_in_training", 0)) if isinstance(metrics, dict) else 0

    def decoded_as(self, pattern: "Predictions") -> dict[str, Prediction]:
        """Any decoding but its own needs the saved logits, with all that the other run's decoding drew on."""
        decoding = pattern.decoding
        if decoding is None or decoding == self.decoding:
            return self.texts
        if "carried" in pattern.folder.read_metrics() and not self._saved.logits.carried:
            raise UserError(f"{self.path} holds no answers carried from translations.")
        saved = self._saved._replace(logits=replace(self._saved.logits, abstains=decoding.abstains))
        return saved.judged(replace(decoding, gates=saved.answers.gates)).predictions  # a gate belongs to its model


def _stored_decoding(folder: ResultFolder, texts: dict[str, Prediction]) -> Decoding | None:
    metrics = folder.read_metrics()
    if not isinstance(metrics, dict) or not {"answers", "format_version"} <= metrics.keys():
        return None  # there is no metrics.json, or another program wrote it
    check_format(metrics["format_version"], RESULTS_FORMAT, folder.metrics)
    if any(texts.get(row["id"]) != _prediction_in(row) for row in read_journal(folder.nbest)):
        return None  # the predictions were edited afterwards, so the stored settings no longer describe them
    abstains = metrics.get("abstains", "best_threshold" in metrics)  # the first release gave only that sign of it
    return Decoding(**metrics["answers"], abstains=abstains)


def _prediction_in(row: dict[str, Any]) -> Prediction:
    """Of a row of nbest.jsonl."""
    return [part["text"] for part in row["parts"]] if "parts" in row else str(row["candidates"][0]["text"])


def differences(a: Sequence[Predictions], b: Sequence[Predictions]) -> dict[str, dict[str, list[Any]]]:
    """Each setting on which the known decodings disagree, with the distinct values that it has on each side."""
    found = {}
    for name in Decoding.declared():
        values = {
            side: list(dict.fromkeys(getattr(run.decoding, name) for run in runs if run.decoding))
            for side, runs in (("a", a), ("b", b))
        }
        if len({*values["a"], *values["b"]}) > 1:
            found[name] = values
    return found


def typical(runs: Sequence[Predictions]) -> Predictions:
    """The first of the runs that have the commonest decoding."""
    decodings = [run.decoding for run in runs]
    return max(runs, key=lambda run: decodings.count(run.decoding))
