"""python -m benchmarks.translations.gains ANSWERS: the F1 that translations gave, from the folders of `answers.py`.

Each gate is tried unfitted, and fitted on the part `fit` if ANSWERS has that. Both are decoded from the stored logits.
"""

import sys
from dataclasses import replace
from pathlib import Path

from mrc_ds.outputs.gate import fit_gates
from mrc_ds.runs.tables import table
from mrc_ds.scoring.intervals import interval_between
from mrc_ds.scoring.results import Results, StoredResults


def gain(alone: Results, helped: Results, saved: StoredResults) -> str:
    interval = interval_between(saved.examples, alone.predictions, helped.predictions, saved.scorer)
    assert interval is not None
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(helped.metrics["f1"] - alone.metrics["f1"], *interval["f1"])


def main(answers: Path) -> None:
    gates: dict[str, list[float]] = {}
    for saved in map(StoredResults.open, answers.glob("fit.*+*")):
        gates |= fit_gates(saved.logits, saved.examples, saved.answers.xlrc_carry_floor)
    rows = []
    for folder in sorted([*answers.glob("human.*+*"), *answers.glob("machine.*+*")]):
        saved, alone = StoredResults.open(folder), StoredResults.open(answers / folder.name.split("+")[0]).judged()
        ways: list[dict] = [{"xlrc_carry": False}, {}, *([{"gates": gates}] if gates else [])]
        gains = [gain(alone, saved.judged(replace(saved.answers, **way)), saved) for way in ways]
        rows.append([folder.name, f"{alone.metrics['f1']:.1f}", *gains])
    print(table(["target + source", "alone", "no gate", "unfitted", *["fitted"] * bool(gates)], rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
