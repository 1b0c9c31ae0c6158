"""The tagging layer beside one best span, after one pass over a few hundred questions. It runs on a CPU.

python -m benchmarks.several_spans multispanqa MultiSpanQA_data/valid.json OUTPUT
python -m benchmarks.several_spans cmqa CMQA/dev.json OUTPUT

Neither file is a training set, so each is cut in two: the last 200 questions are the test set.
"""

import argparse
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoModel, AutoTokenizer

from mrc_ds import Reader, Settings, fit
from mrc_ds.data.examples import Example, Reference
from mrc_ds.data.formats.output import write_examples
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.tables import table
from mrc_ds.scoring.metrics import MULTISPAN, Prediction, Scorer
from mrc_ds.scoring.results import StoredResults
from mrc_ds.system import memory
from mrc_ds.system.text import read_text

ENGLISH_READER = "distilbert/distilbert-base-cased-distilled-squad"
CHINESE_ENCODER = "google-bert/bert-base-chinese"
CHINESE_LAYERS = 6  # its lowest, so that it costs what the English reader does
TEST_QUESTIONS = 200
TRAINING_QUESTIONS = 453  # all that MultiSpanQA's file has left
TRAINING = {"head": "span", "num_train_epochs": 1, "batch_size": 4, "learning_rate": 5e-5, "dropout": 0.0}


def read_cmqa(path: Path) -> list[Example]:
    """Its `fine` spans are the parts. Only the questions that have several are kept."""
    examples = []
    for number, row in enumerate(map(json.loads, read_text(path).splitlines()), 1):
        parts = sorted({(start, end) for _, (start, end) in row["fine"]})
        example = Example(str(number), row["question"].strip(), row["context"])
        examples.append(example.with_answers([[Reference(row["context"][slice(*part)], part[0]) for part in parts]]))
    return [example for example in examples if example.has_parts]


def lowest_layers(folder: Path) -> str:
    AutoModel.from_pretrained(CHINESE_ENCODER, num_hidden_layers=CHINESE_LAYERS).save_pretrained(folder)
    AutoTokenizer.from_pretrained(CHINESE_ENCODER).save_pretrained(folder)
    return str(folder)


def train(examples: Sequence[Example], model: str, output: Path, **changes: Any) -> StoredResults:
    files = {"train_file": output / "train.jsonl", "test_file": output / "test.jsonl"}
    write_examples(files["train_file"], examples[:-TEST_QUESTIONS][:TRAINING_QUESTIONS])
    write_examples(files["test_file"], examples[-TEST_QUESTIONS:])
    given: dict[str, Any] = {name: str(path) for name, path in files.items()} | TRAINING | changes
    fit(Settings(model_name_or_path=model, output_dir=str(output / "run"), **given))
    return StoredResults.open(RunFolder(output / "run").further("test").path)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", choices=("multispanqa", "cmqa"))
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--reversed", action="store_true", help="Test on the first questions instead.")
    parser.add_argument("--max_steps", type=int, help="Stop so early, to rehearse.")
    given = parser.parse_args(words)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    memory.reuse_freed_tensors()
    given.output.mkdir(parents=True, exist_ok=True)

    rows: dict[str, dict[str, Prediction]] = {}
    if given.set == "multispanqa":
        examples, model = read_files([given.data], Use.TRAIN).examples, ENGLISH_READER
    else:
        examples, model = read_cmqa(given.data), lowest_layers(given.output / "encoder")
    saved = train(examples[::-1] if given.reversed else examples, model, given.output, max_steps=given.max_steps)
    rows["the tagger"] = saved.judged().predictions
    rows["one best span, by its span layer"] = (
        saved._replace(logits=replace(saved.logits, arrays={})).judged().predictions
    )
    if model == ENGLISH_READER:
        ranked = Reader.from_pretrained(model).ranked(saved.examples, None)
        rows["one best span, before training"] = {
            e.id: own[0].text for e, own in zip(saved.examples, ranked, strict=True)
        }

    keys = ("exact_match_precision", "exact_match_recall", "exact_match", "f1")
    scores = {name: Scorer(MULTISPAN).summary(saved.examples, found) for name, found in rows.items()}
    cells = [[name, *(f"{found[key]:.1f}" for key in keys)] for name, found in scores.items()]
    print(table([given.set, "precision", "recall", "exact F1", "overlap F1"], cells))


if __name__ == "__main__":
    main()
