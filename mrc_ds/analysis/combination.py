"""`mrc-ds combine`: one set of answers from several readers' results. They vote on spans of characters, so their
tokenizers and windows need not agree, and each votes as it was decoded."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mrc_ds.answering.prediction import Answered, check_output, write_sets
from mrc_ds.data.examples import NOWHERE, Example, Kind
from mrc_ds.outputs.answer import Answer
from mrc_ds.outputs.span import find_candidates
from mrc_ds.runs.folder import ResultFolder
from mrc_ds.runs.logits import Logits
from mrc_ds.runs.ownership import Guard
from mrc_ds.scoring.decoder import decide
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import Results, judge
from mrc_ds.settings.groups import AnswerSettings, MetricSettings
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import read_journal

Span = tuple[int, int]
_TINY = 1e-300  # stands for a chance of 0, whose logarithm is not finite
# A score that one run owes to this very set flatters the combination too.
_MARKS = ("tuned_on_this_set", "best_checkpoint_chosen_on_this_set", "seen_in_training")


class Vote(NamedTuple):
    """One run's view of one question."""

    answers: list[Answer]  # as it ranked them
    abstains: bool  # whether it has a threshold for no answer
    kinds: np.ndarray  # [4]: its kind classifier's probabilities, or zeros if it has none

    def chances(self) -> dict[Span, float]:
        """A softmax over its spans. They get the chances by rank, as `expected` scoring has an order of its own."""
        spans = [answer for answer in self.answers if answer.start != NOWHERE]
        scores = np.sort([answer.score for answer in spans])[::-1]
        chances = np.exp(scores - np.logaddexp.reduce(scores))
        return {(answer.start, answer.end): chance for answer, chance in zip(spans, chances.tolist(), strict=True)}

    def margin(self) -> float | None:
        """By how much no answer leads the best span, beyond the run's own threshold."""
        span = next((answer for answer in self.answers if answer.start != NOWHERE), None)
        nothing = next((answer for answer in self.answers if not answer.text), None)
        return nothing.score - span.score if self.abstains and span and nothing else None

    def withholds(self) -> bool:
        """Whether it gave no answer for another reason than that margin, such as --min_confidence."""
        says_yes_or_no = self.kinds.argmax() in (Kind.YES, Kind.NO)
        return not self.answers[0].text and (says_yes_or_no or (self.margin() or 0) <= 0)


class Member(NamedTuple):
    """One of the runs."""

    path: Path
    examples: dict[str, Example]  # by id, as are the votes
    votes: dict[str, Vote]
    metrics: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Member":
        folder = ResultFolder(path)
        if lacking := [file.name for file in (folder.questions, folder.nbest, folder.logits) if not file.is_file()]:
            raise UserError(
                f"{path} has no {lacking[0]}. Name a finished run that had validation data, or a folder that "
                "`mrc-ds predict` wrote without --several_passages."
            )
        logits, rows = Logits.load(folder.logits), read_journal(folder.nbest)
        if "tags" in logits.arrays:
            raise UserError(f"{path} holds answers of several spans, and runs can vote only on single spans.")
        try:
            examples = [Example.from_row(row) for row in read_journal(folder.questions)]
            ranked = {row["id"]: [Answer(**answer) for answer in row["candidates"]] for row in rows}
        except (LookupError, TypeError) as error:
            raise UserError(f"The results in {path} are damaged: {error!r}. Run `mrc-ds predict` again.") from None
        if not [example.id for example in examples] == list(ranked) == logits.ids:
            raise UserError(f"The files in {path} do not hold the same questions. Run `mrc-ds predict` again.")
        kinds = decide(logits, find_candidates(logits, AnswerSettings(n_best_size=1))).kinds
        votes = {id: Vote(ranked[id], logits.abstains, own) for id, own in zip(logits.ids, kinds, strict=True)}
        return cls(path, {example.id: example for example in examples}, votes, folder.read_metrics())


def combine_runs(
    paths: Sequence[Path], output: Path, metric: MetricSettings | None, overwrite: bool
) -> Mapping[str, Any]:
    """Writes a result folder. Returns the metrics, or where the data has no answers, what was written."""
    if len(paths) < 2:
        raise UserError("Name at least two runs to combine, with spaces between them.")
    guard = Guard([file for path in paths for file in ResultFolder(path).result_files()], overwrite)
    check_output(output, [""], guard)
    members = [Member.open(path) for path in paths]
    examples = _shared_questions(members)
    results = _combined(examples, members, _scorer(examples, members, metric))
    answered = Answered(results.save, results.metrics, len(examples), calibrated=False)
    write_sets({output: answered}, guard)
    return answered.summary(output)


def _shared_questions(members: Sequence[Member]) -> list[Example]:
    """In the first run's order. A run on the same questions without their labels may take part."""
    first, shared = members[0], dict(members[0].examples)
    for other in members[1:]:
        for id in {**shared, **other.examples}:
            ours, theirs = shared.get(id), other.examples.get(id)
            if ours is None or theirs is None:
                fault = f"only {other.path if theirs else first.path} has the question {id}"
            elif (ours.question, ours.context) != (theirs.question, theirs.context):
                fault = f"the question {id} has another text or passage"
            elif ours.is_scored and theirs.is_scored and ours.references != theirs.references:
                fault = f"the question {id} has other labels"
            else:
                shared[id] = ours if ours.is_scored else theirs
                continue
            raise UserError(
                f"{first.path} and {other.path} answer different data: {fault}. "
                "Run `mrc-ds predict` with each model on one file, and combine those folders."
            )
    return list(shared.values())


def _scorer(examples: Sequence[Example], members: Sequence[Member], metric: MetricSettings | None) -> Scorer:
    stored = next((member.metrics for member in members if "metric" in member.metrics), None)
    if stored and not metric:
        return Scorer(stored["metric"], stored.get("language"))
    labelled = any(example.references is not None for example in examples)
    return Scorer.for_data(examples, metric or MetricSettings()) if labelled else Scorer("squad")


def _combined(examples: Sequence[Example], members: Sequence[Member], scorer: Scorer) -> Results:
    votes = [[member.votes[example.id] for member in members] for example in examples]
    results = judge(
        examples, _as_logits([example.id for example in examples], votes), AnswerSettings(scoring="raw"), scorer
    )
    for answers, own in zip(results.decoded.answers, votes, strict=True):
        answers[:] = [replace(answer, confidence=_confidence(answer, own)) for answer in answers]
    if results.metrics:
        results.metrics.pop("best_threshold", None)  # no model could be given it
        marks = {mark: max(member.metrics.get(mark, 0) for member in members) for mark in _MARKS}
        results.metrics.update({mark: value for mark, value in marks.items() if value})
        results.metrics["combined"] = [str(member.path) for member in members]
    return results


def _confidence(answer: Answer, votes: Sequence[Vote]) -> float:
    """The mean of the runs' confidences in it."""
    place = answer.text, answer.start
    return sum(own.confidence for vote in votes for own in vote.answers if (own.text, own.start) == place) / len(votes)


def _as_logits(ids: list[str], votes: Sequence[Sequence[Vote]]) -> Logits:
    """The outcome in the form of a reader's, so that all that opens a reader's results opens these.

    Each span is a window of one token, whose start logit is the log of the span's mean chance.
    """
    spans: list[Span] = []
    scores: list[float] = []
    counts, nulls, kinds = [], [], []
    for own in votes:
        chances: dict[Span, float] = defaultdict(float)
        for span, chance in (item for vote in own for item in vote.chances().items()):
            chances[span] += chance / len(own)
        logs = np.log(np.maximum(list(chances.values()) or [1.0], _TINY))
        margin, kind = _verdict(own)
        spans += chances or [(0, 0)]  # a token without characters is no answer
        scores += logs.tolist()
        counts.append(len(logs))
        nulls.append(logs.max() + margin if chances else 0.0)
        kinds.append(np.log(np.maximum(kind, _TINY)))
    starts, ends = np.array(spans, np.int32).T
    return Logits(
        ids=ids,
        abstains=any(vote.abstains or vote.withholds() for own in votes for vote in own),
        window_question=np.repeat(np.arange(len(ids), dtype=np.int32), counts),
        window_offsets=np.arange(len(spans) + 1),
        spans=np.stack([scores, np.zeros(len(scores))], axis=1),
        char_starts=starts,
        char_ends=ends,
        null=np.repeat(nulls, counts),
        arrays={"kinds": np.repeat(kinds, counts, axis=0)},
        model="combined",
    )


def _verdict(votes: Sequence[Vote]) -> tuple[float, np.ndarray]:
    """The mean margin of no answer and the mean chance of each kind, each over the runs that have one."""
    only_spans = np.eye(len(Kind))[Kind.SPAN]
    if sum(vote.withholds() for vote in votes) > len(votes) / 2:
        return 1.0, only_spans
    margins = [margin for vote in votes if (margin := vote.margin()) is not None]
    kinds = [vote.kinds for vote in votes if vote.kinds.any()]
    return float(np.mean(margins or [-np.inf])), np.mean(kinds or [only_spans], axis=0)
