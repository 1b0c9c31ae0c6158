"""Kills runs and chains at random moments, resumes them, and compares the weights with undisturbed ones.

python -m tests.support.random_kills [KILLS]
"""

import json
import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from signal import SIGKILL

from transformers import AutoConfig, AutoModel, BertTokenizer

from tests.support.files import SAMPLE, XLRC, as_flags, quick_settings, weights_bytes
from tests.support.launching import assert_finished, job, run_jobs

KILLS_IN_A_ROW = 4  # on one run, before it may finish
# Where a kill's clock starts, and for how many seconds it may run.
PHASES = {"preparation": 0.15, "steps": 0.5, "checkpoint": 0.08, "final save": 0.08}
KINDS = (("zero1", 2), ("zero2", 1), ("zero3", 2), ("chain", 1), ("chain", 2))  # each with its ranks


def small_encoder(folder):
    """With the sample's characters for a vocabulary, so that a job takes a second or two."""
    characters = sorted(set("".join(path.read_text() for path in SAMPLE.glob("*.json")).lower()))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *(f"##{one}" for one in characters)]
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    AutoModel.from_config(AutoConfig.for_model("bert", vocab_size=len(words), **shape)).save_pretrained(folder)
    return folder


def kill_at_random(root, kills):
    """For each run: its kind, the phases in which it was really killed, and whether it ended with the same weights."""
    model, rng = small_encoder(root / "encoder"), random.Random(0)

    def spec(name, kind, ranks, **faults):  # saving at every step, so that kills come in the middle of saves
        common = {"save_steps": 1, "max_eval_samples": 4, "max_train_samples": 16, "cache_dir": root / name / "cache"}
        if kind != "chain":
            settings = quick_settings(model, root / name, **XLRC, **common, deepspeed=kind, max_steps=5)
            return job(settings, ranks=ranks, **faults)
        flags = as_flags(common | {"model_name_or_path": model, "output_dir": root / name, "max_steps": 2})
        return job({}, ranks=ranks, **faults) | {"words": ["chain", "demo_chain", *flags]}

    jobs = {f"whole{number}": spec(f"whole{number}", *kind) for number, kind in enumerate(KINDS)}
    plans = []
    for number in range(-(-kills // KILLS_IN_A_ROW)):
        kind = KINDS[number % len(KINDS)]
        phases = sorted(rng.choices(list(PHASES), k=KILLS_IN_A_ROW), key=list(PHASES).index)
        for turn, phase in enumerate(phases):
            call = rng.randint(1, 2) if kind[0] == "chain" else 1  # so that its later stages are hit too
            fault = [phase, call, rng.uniform(0, PHASES[phase])]
            jobs[f"kill{number}-{turn}"] = spec(str(number), *kind, kill_in_phase=fault)
        jobs[f"resume{number}"] = spec(str(number), *kind)
        plans.append((kind, phases))
    outcomes = run_jobs(root, jobs)
    for number, (kind, phases) in enumerate(plans):
        assert_finished(outcomes[f"resume{number}"])
        ends = [outcomes[f"kill{number}-{turn}"] for turn in range(KILLS_IN_A_ROW)]
        assert all(-SIGKILL in end.statuses or set(end.statuses) == {0} for end in ends), ends
        last = "chinese" if kind[0] == "chain" else ""
        yield {
            "kind": kind[0],
            "killed_in": [phase for phase, end in zip(phases, ends, strict=True) if -SIGKILL in end.statuses],
            "identical": weights_bytes(root / str(number) / last)
            == weights_bytes(root / f"whole{number % len(KINDS)}" / last),
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(WANDB_MODE="disabled", MRC_CACHE=scratch)
        rows = list(kill_at_random(Path(scratch), int([20, *sys.argv[1:]][-1])))
    counts = Counter(f"{row['kind']}, {phase}" for row in rows for phase in row["killed_in"])
    print(json.dumps(dict(sorted(counts.items())), indent=1))
    print(f"{counts.total()} kills; {sum(row['identical'] for row in rows)} of {len(rows)} runs ended identical")
    sys.exit(not all(row["identical"] for row in rows))
