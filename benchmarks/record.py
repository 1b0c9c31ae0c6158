"""Turns a finished run into a record that can be committed and scored again: offsets, and no text of the data set.

python -m benchmarks.record RUN… RECORD.json --command "deepspeed …" --hardware "…" --hours 7.5

For a chain, name its stages in order. The last is scored, and the loss curve runs through them all.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mrc_ds.data.examples import Example
from mrc_ds.runs.folder import RunFolder
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.scoring.results import StoredResults
from mrc_ds.settings.groups import Scoring
from mrc_ds.system.files import read_journal, write_text

SCORINGS: tuple[Scoring, ...] = ("raw", "ilf", "linear")


def loss_curve(runs: Sequence[Path]) -> list[tuple[int, float]]:
    curve: list[tuple[int, float]] = []
    for run in runs:
        steps_before = curve[-1][0] if curve else 0
        curve += [(steps_before + row["step"], round(row["loss"], 4)) for row in read_journal(RunFolder(run).log)]
    return curve


def record_of(runs: Sequence[Path]) -> dict[str, Any]:
    """`answers` are those of the run's own scoring. `other_answers` has those in which another scoring differs."""
    stored = StoredResults.open(runs[-1])
    scores, spans = {}, {}
    for scoring in dict.fromkeys([*SCORINGS, stored.answers.scoring]):
        results = stored.judged(replace(stored.answers, scoring=scoring))
        scores[scoring] = {key: results.metrics[key] for key in ("exact_match", "f1")}
        best = (answers[0] for answers in results.decoded.answers)
        spans[scoring] = {e.id: [answer.start, answer.end] for e, answer in zip(stored.examples, best, strict=True)}
    own = spans.pop(stored.answers.scoring)
    return {
        "metric": stored.scorer.metric,
        "scoring": stored.answers.scoring,
        "scores": scores,
        "loss": loss_curve(runs),
        "answers": own,
        "other_answers": {
            scoring: {id: span for id, span in found.items() if span != own[id]} for scoring, found in spans.items()
        },
    }


def score_again(record: dict[str, Any], examples: Sequence[Example]) -> dict[str, dict[str, float]]:
    """What `scores` must be, from the offsets and the data set alone."""
    scores = {}
    for scoring in record["scores"]:
        spans = record["answers"] | record["other_answers"].get(scoring, {})
        predictions = {example.id: example.context[slice(*spans[example.id])] for example in examples}
        metrics = Scorer(record["metric"]).metrics(examples, predictions)
        scores[scoring] = {key: metrics[key] for key in ("exact_match", "f1")}
    return scores


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("record", type=Path)
    parser.add_argument("--command", required=True)
    parser.add_argument("--hardware", required=True)
    parser.add_argument("--hours", type=float, required=True)
    given = parser.parse_args(words)
    record = {"command": given.command, "hardware": given.hardware, "hours": given.hours, **record_of(given.runs)}
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in record.items()]
    write_text(given.record, "{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
