"""A student taught on questions that a model wrote, beside one taught on as many human ones about the same passages.

    python -m benchmarks.written_questions squad/dev-v1.1.json.gz SCRATCH

Every other article gives passages to teach on, and the rest give human questions to score on.
"""

import argparse
import json
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.collection import PRECISION, f1_of, gain, on_its_own, questions
from mrc_ds import Reader, Settings, fit
from mrc_ds.data.examples import Example
from mrc_ds.data.formats.output import write_examples
from mrc_ds.generation.job import Generation
from mrc_ds.search.negatives import wrong_passages
from mrc_ds.settings.flags import checked_layer
from mrc_ds.settings.groups import FileSettings
from mrc_ds.system.files import write_json_lines
from mrc_ds.system.memory import reuse_freed_tensors

TEACHER = "deepset/roberta-base-squad2"
THRESHOLDS = (0.0, 3.0, 1e9)  # the default, a bolder one, and one at which a reader must answer


def at_threshold(
    reader: Reader, threshold: float, asked: Sequence[Example], lacking: Sequence[Example]
) -> dict[str, float]:
    """The F1 on the questions that have an answer, and the percentage of no answers on those and on the `lacking`."""
    reader = reader.with_answer_settings(null_score_diff_threshold=threshold)
    given, wrong = (
        [answer.text for answer in reader.answer([own.question for own in part], [own.context for own in part])]
        for part in (asked, lacking)
    )
    return {
        "threshold": threshold,
        "f1": f1_of(asked, given).mean(),
        "abstains_wrongly": 100 * given.count("") / len(given),
        "abstains_rightly": 100 * wrong.count("") / len(wrong),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--generator", default="google/flan-t5-base")
    parser.add_argument("--passages", type=int, default=400)
    parser.add_argument("--questions", type=int, default=400, help="to score on")
    parser.add_argument("--epochs", type=int, default=2)
    given = parser.parse_args()
    reuse_freed_tensors()
    examples, draw, scratch = questions(given.data), random.Random(0), given.scratch
    taught = set(list(dict.fromkeys(own.article for own in examples))[::2])
    passages = draw.sample(
        list(dict.fromkeys(own.context for own in examples if own.article in taught)), given.passages
    )
    others = [own for own in examples if own.article not in taught]
    asked, lacking = draw.sample(others, given.questions), draw.sample(wrong_passages(others, 1), given.questions)

    write_json_lines(scratch / "passages.jsonl", ({"text": text} for text in passages))
    job, start = Generation(model=given.generator, answers=False, per_passage=5), time.monotonic()
    summary = job.run([scratch / "passages.jsonl"], scratch / "written.jsonl", FileSettings())
    print(json.dumps(summary | {"seconds": time.monotonic() - start}), flush=True)
    near = summary["on_a_near_passage"]
    human = draw.sample([own for own in examples if own.context in passages], summary["questions"] - near)
    human += draw.sample(wrong_passages(human, 1), near)
    write_examples(scratch / "human.jsonl", [replace(own, references=None) for own in human])

    scores = {}
    for arm in ("written", "human"):
        values: dict[str, Any] = {"model_name_or_path": TEACHER, "teacher": TEACHER, "keep_layers": 6, "batch_size": 8}
        values |= {"unlabelled_file": str(scratch / f"{arm}.jsonl"), "output_dir": str(scratch / arm)}
        fit(Settings(**checked_layer(values), learning_rate=5e-5, num_train_epochs=given.epochs, precision=PRECISION))
        reader = Reader.from_pretrained(scratch / arm / "model", precision=PRECISION)
        scores[arm] = on_its_own(reader, asked)
        for threshold in THRESHOLDS:
            print(json.dumps({"arm": arm, **at_threshold(reader, threshold, asked, lacking)}), flush=True)
    print(json.dumps({"gain_of_written": gain(scores["written"], scores["human"])}))


if __name__ == "__main__":
    main()
