"""The time and memory of indexing and of searching, beside bm25s held in memory. Each step is a process, on one core.

    python -m benchmarks.search_scale squad/dev-v1.1.json.gz SCRATCH --passages 100000 1000000

A passage is a hundred words, drawn by their frequency in the data set's passages. The questions are its own.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

_WORDS, _QUESTIONS = 100, 300


def write(data: Path, folder: Path, count: int) -> None:
    from mrc_ds.data.reading.files import Use, read_files

    examples, draw = read_files([data], Use.SCORE).examples, np.random.default_rng(0)
    words = np.array(" ".join(dict.fromkeys(example.context for example in examples)).split(), object)
    (folder / "questions.json").write_text(
        json.dumps(draw.choice([own.question for own in examples], _QUESTIONS).tolist())
    )
    with (folder / "passages.jsonl").open("w") as file:
        for number in range(count):
            print(json.dumps({"id": number, "text": " ".join(draw.choice(words, _WORDS))}), file=file)


def timed(search: Any, folder: Path) -> dict[str, float]:
    seconds = []
    for question in json.loads((folder / "questions.json").read_text()):
        start = time.perf_counter()
        search(question)
        seconds.append(time.perf_counter() - start)
    return {"mean_ms": 1000 * np.mean(seconds), "p95_ms": 1000 * np.quantile(seconds, 0.95)}


def our_index(folder: Path) -> None:
    from mrc_ds.search.building import build_index
    from mrc_ds.settings.groups import FileSettings

    build_index([folder / "passages.jsonl"], folder / "ours", FileSettings(), overwrite=True)


def our_search(folder: Path) -> dict[str, float]:
    from mrc_ds import Index

    return timed(Index(folder / "ours").search, folder)


def bm25s_index(folder: Path) -> None:
    import bm25s

    with (folder / "passages.jsonl").open() as file:
        rows = list(map(json.loads, file))
    engine = bm25s.BM25()
    engine.index(bm25s.tokenize([row["text"] for row in rows], show_progress=False), show_progress=False)
    engine.save(folder / "bm25s", corpus=rows)


def bm25s_search(folder: Path) -> dict[str, float]:
    import bm25s

    engine, quiet = bm25s.BM25.load(folder / "bm25s", load_corpus=True), {"show_progress": False}
    return timed(lambda question: engine.retrieve(bm25s.tokenize(question, **quiet), k=10, **quiet), folder)


STEPS = {step.__name__: step for step in (our_index, our_search, bm25s_index, bm25s_search)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--passages", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--step", choices=STEPS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.step:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        start = time.monotonic()
        found = STEPS[given.step](given.scratch) or {"seconds": time.monotonic() - start}
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        memory = {"peak_mib": status["VmHWM"], "unshared_mib": status["RssAnon"]}
        found |= {name: int(size.split()[0]) // 1024 for name, size in memory.items()}
        print(json.dumps({"step": given.step, "passages": given.passages[0]} | found), flush=True)
        return
    for count in given.passages:
        (folder := given.scratch / str(count)).mkdir(parents=True, exist_ok=True)
        write(given.data, folder, count)
        for step in STEPS:
            words = [given.data, folder, "--passages", count, "--step", step]
            subprocess.run([sys.executable, "-m", "benchmarks.search_scale", *map(str, words)], check=True)


if __name__ == "__main__":
    main()
