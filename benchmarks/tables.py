"""Fills Kleister NDA's dev table with a reader, after training it on the first so many rows of the training table.

python -m benchmarks.tables kleister-nda runs/nda --contracts 0,10,30,254
"""

import argparse
import csv
import json
import math
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

READER = "distilbert/distilbert-base-cased-distilled-squad"
TRAINING = "--batch_size", 8, "--learning_rate", 5e-5


def mrc_ds(*words: object) -> tuple[Any, float]:
    """What the command prints, and its seconds."""
    start = time.monotonic()
    done = subprocess.run([sys.executable, "-m", "mrc_ds", *map(str, words)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1]), time.monotonic() - start


def literal_f1(gold: Path, table: Path) -> float:
    """Only case, commas and full stops are ignored, so 24 months is not 2 years, and & is not `and`."""

    def pairs(path: Path, columns: list[str]) -> set[tuple[str, str, str]]:
        with path.open(encoding="utf-8-sig", newline="") as file:
            cells = [(row["file"], name, row[name]) for row in csv.DictReader(file) for name in columns]
        plain = (
            (*place, re.sub("[,.]", "", part).strip().lower()) for *place, cell in cells for part in cell.split(";")
        )
        return {(file, name, value) for file, name, value in plain if value}

    columns = gold.read_text().partition("\n")[0].split(",")[1:]
    wanted, given = pairs(gold, columns), pairs(table, columns)
    return 200 * len(wanted & given) / (len(wanted) + len(given))


def measure(data: Path, output: Path, contracts: int, model: str, precision: str, epochs: int | None) -> dict[str, Any]:
    output.mkdir(parents=True, exist_ok=True)
    questions, found = ("--questions", data / "questions.yaml"), {"model": model, "contracts": contracts}
    if contracts:
        rows, labels = output / "train.csv", output / "train.jsonl"
        rows.write_text("".join((data / "train.csv").read_text().splitlines(keepends=True)[: 1 + contracts]))
        converting = "--documents", data / "train", *questions, "--output", labels, "--on_bad_record", "skip"
        found["labels"] = mrc_ds("convert", rows, *converting)[0]
        found["epochs"] = epochs = epochs or max(2, math.ceil(20 / math.sqrt(contracts)))
        training = "--train_file", labels, "--output_dir", output / "run", "--num_train_epochs", epochs, *TRAINING
        found["training_seconds"] = mrc_ds("train", "--model_name_or_path", model, *training, "--precision", precision)[
            1
        ]
        model = str(output / "run/model")
    table = output / "dev.csv"
    summary, seconds = mrc_ds("extract", model, data / "dev", *questions, "--output", table, "--precision", precision)
    found["seconds_a_contract"] = seconds / summary["documents"]
    found["literal_f1"] = literal_f1(data / "dev.csv", table)
    return found | mrc_ds("evaluate", data / "dev.csv", table, *questions)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with train.csv, dev.csv, questions.yaml and the folders of PDFs")
    parser.add_argument("output", type=Path)
    parser.add_argument("--contracts", default="0,10,30,254")
    parser.add_argument("--model", default=READER)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--epochs", type=int, help="by default 7 for 10 contracts, 4 for 30, and 2 for 100 or more")
    given = parser.parse_args()
    for count in map(int, given.contracts.split(",")):
        found = measure(given.data, given.output / str(count), count, given.model, given.precision, given.epochs)
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
