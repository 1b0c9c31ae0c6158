"""The runs in a report: their names, colours and answers, and which is compared with which."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.analysis.comparison import compare_predictions
from mrc_ds.analysis.decodings import Decoding, Predictions
from mrc_ds.analysis.figures import run_colour
from mrc_ds.data.examples import NOWHERE, Example, Reference
from mrc_ds.outputs.answer import Answer
from mrc_ds.runs.chains import ChainFolder
from mrc_ds.runs.folder import RunFolder
from mrc_ds.scoring.error_types import error_type
from mrc_ds.scoring.metrics import Score
from mrc_ds.scoring.results import StoredResults, prediction_of

UNLABELLED = "not labelled"


class Question(NamedTuple):
    """What makes a question the same in two runs. The id does not suffice, as translations of a set share ids."""

    id: str
    question: str
    context: str

    @classmethod
    def of(cls, example: Example) -> "Question":
        return cls(example.id, example.question, example.context)


class Outcome(NamedTuple):
    example: Example
    parts: list[Answer]  # of the run's answer: none if it abstained, and several only from a model that tags them
    score: Score
    type: str  # correct, not labelled, or one of the error types

    @property
    def spans(self) -> list[tuple[int, int]]:
        return _located(self.parts)

    @property
    def gold_spans(self) -> list[tuple[int, int]]:
        """Of the gold answer that shares most with the run's, or else of the first that is in the passage."""

        def shared(gold: list[tuple[int, int]]) -> int:
            return sum(max(min(a[1], b[1]) - max(a[0], b[0]), 0) for a in gold for b in self.spans)

        return max(filter(None, map(_located, self.example.answers)), key=shared, default=[])


def _located(parts: Iterable[Answer | Reference]) -> list[tuple[int, int]]:
    return [(part.start, part.end) for part in parts if part.start != NOWHERE]


@dataclass
class Run:
    number: int
    name: str
    folder: RunFolder
    settings: dict[str, Any]
    saved: StoredResults | None  # of its main set, if that has been scored
    outcomes: dict[Question, Outcome]

    @classmethod
    def open(cls, number: int, name: str, folder: RunFolder) -> "Run":
        settings = folder.read_settings() if folder.settings.exists() else {}
        if not folder.metrics.exists():
            return cls(number, name, folder, settings, None, {})
        saved, outcomes = StoredResults.open(folder.path), {}
        for example, parts in zip(saved.examples, saved.judged().decoded.parts, strict=True):
            score = saved.scorer.score(example, [part.text for part in parts])
            found = UNLABELLED if example.references is None else error_type(example, parts, score)
            outcomes[Question.of(example)] = Outcome(example, parts, score, found)
        return cls(number, name, folder, settings, saved, outcomes)

    @property
    def colour(self) -> str:
        return run_colour(self.number)

    @property
    def metrics_by_set(self) -> dict[str, dict[str, Any]]:
        folders = self.folder.result_folders()
        return {name: metrics for name, folder in folders.items() if (metrics := folder.read_metrics())}

    def predictions(self) -> Predictions:
        tagger = self.saved is not None and "tags" in self.saved.logits.arrays
        texts = {question.id: prediction_of(outcome.parts, tagger) for question, outcome in self.outcomes.items()}
        decoding = Decoding(**asdict(self.saved.answers), abstains=self.saved.logits.abstains) if self.saved else None
        return Predictions(self.folder.path, texts, decoding)


def open_runs(folders: Sequence[Path]) -> list[Run]:
    """A run is named after its folder, with as many parent folders as tell it from the others."""
    found: dict[Path, tuple[RunFolder, int]] = {}
    for folder in folders:
        for run in ChainFolder(folder).runs():
            found.setdefault(run.path.resolve(), (run, 1 if run.path == folder else 2))
    runs = []
    for number, (path, (run, depth)) in enumerate(found.items()):
        while any(other != path and other.parts[-depth:] == path.parts[-depth:] for other in found):
            depth += 1
        runs.append(Run.open(number, str(Path(*path.parts[-depth:])), run))
    return runs


class Pair(NamedTuple):
    a: Run
    b: Run
    fixed: list[Question]
    broken: list[Question]
    found: dict[str, Any]  # as `mrc-ds compare --json` prints it
    passages: int  # how many the compared questions have

    @property
    def names(self) -> dict[str, str]:
        return {"a": self.a.name, "b": self.b.name}


def compared(runs: Sequence[Run]) -> Iterator[Pair]:
    """Each run against the first one that has some of its questions, on those questions and by that one's metric."""
    for b in runs:
        a = next((run for run in runs[: b.number] if not run.outcomes.keys().isdisjoint(b.outcomes)), None)
        if a is None or a.saved is None:
            continue
        shared = {question.id: question for question in a.outcomes if question in b.outcomes}
        examples = [a.outcomes[question].example for question in shared.values()]
        found = compare_predictions(examples, [a.predictions()], [b.predictions()], a.saved.scorer)
        fixed, broken = ([shared[id] for id in found[fate]] for fate in ("fixed", "broken"))
        yield Pair(a, b, fixed, broken, found, len({example.context for example in examples if example.is_scored}))
