"""The peak memory of `mrc-ds extract` as a folder grows, with a tiny random model so that the model's own is small.

    python -m benchmarks.extraction [--files 1000 10000] [--suffix xlsx]

Each size runs in a process of its own, and prints one line of JSON.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from mrc_ds.system.cache import sample_folder

TOKENIZER = "google-bert/bert-base-chinese"
_FILES_IN_A_FOLDER = 100


def write_model(folder: Path) -> None:
    from transformers import AutoTokenizer, BertConfig, BertForQuestionAnswering

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    BertForQuestionAnswering(BertConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_documents(folder: Path, count: int) -> None:
    """Each has six lines of the sample's documents in an order of its own, so that no cache can serve two."""
    samples = sorted((sample_folder() / "documents/leases").rglob("*.*"))
    lines, rng = [line for path in samples for line in path.read_text().splitlines() if line], random.Random(0)
    for number in range(count):
        path = folder / str(number // _FILES_IN_A_FOLDER) / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(rng.sample(lines, 6)))


def measure(scratch: Path, count: int, suffix: str) -> dict[str, float]:
    write_documents(documents := scratch / str(count), count)
    words = ["extract", scratch / "model", documents, "--questions", sample_folder() / "documents/questions.yaml"]
    command = [sys.executable, "-m", "mrc_ds", *map(str, words), "--output", f"{documents}.{suffix}"]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("mrc-ds extract failed.")
    return {"files": count, "peak_mib": round(usage.ru_maxrss / 1024), "cpu_seconds": round(usage.ru_utime)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--suffix", default="xlsx", help="the table's format")
    options = parser.parse_args()
    with TemporaryDirectory(prefix="mrc-extraction-") as scratch:
        # In another process, as a child's peak starts at the size of the process that started it.
        with ProcessPoolExecutor(1) as other:
            other.submit(write_model, Path(scratch, "model")).result()
        for count in options.files:
            print(json.dumps(measure(Path(scratch), count, options.suffix)), flush=True)


if __name__ == "__main__":
    main()
