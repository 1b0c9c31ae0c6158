"""Data preparation, and the trainer's memory, at one and ten times CMRC train."""

import json
import time
from dataclasses import replace
from typing import Any

import psutil

from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.proving.workloads import Options, child_job, in_child, random_encoder
from mrc_ds.runs.tables import table
from mrc_ds.system.files import write_json_lines


def run(options: Options) -> tuple[str, Any]:
    examples, results = read_files([options.train], Use.TRAIN).examples, {}
    for times in (1, 10):
        data = options.scratch / f"train-{times}.jsonl"
        # Each copy's passages differ, or they would be tokenized only once.
        copies = (replace(e, id=f"{e.id}-{n}", context=f"{e.context}{n}") for n in range(times) for e in examples)
        write_json_lines(data, (example.to_row() for example in copies))
        settings = {"model_name_or_path": random_encoder("tiny", options), "train_file": data, "max_steps": 5}
        settings |= {"output_dir": options.scratch / f"growth-{times}", "cache_dir": options.scratch / "growth-cache"}
        results[times] = in_child("benchmarks.growth", {"settings": settings, "questions": times * len(examples)})
    keys = ["questions", "prepare_seconds", "training_gib", "peak_gib"]
    rows = [
        [f"{n} ×", *(f"{found[key]:.6g}" for key in keys)] if "error" not in found else [found["error"]]
        for n, found in results.items()
    ]
    return table(["data", *keys], rows), results


def main() -> None:
    """Times the real trainer's preparation, and takes its own memory in the last step, less the mapped files."""
    from mrc_ds import Settings, fit
    from mrc_ds.training import meter, trainer
    from mrc_ds.training.zero import engine

    job = child_job()
    result, load_sets, step = {"questions": job["questions"]}, trainer.load_sets, engine.Engine.step

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        sets = load_sets(*arguments)
        result["prepare_seconds"] = round(time.perf_counter() - start, 1)
        return sets

    def measured(self: engine.Engine, *arguments: Any) -> Any:
        memory = psutil.Process().memory_info()
        result["training_gib"] = round((memory.rss - memory.shared) / 2**30, 2)
        result["peak_gib"] = round(meter.peak_memory_gib(self.device), 2)
        return step(self, *arguments)

    trainer.load_sets, engine.Engine.step = timed, measured  # type: ignore[assignment, method-assign]
    fit(Settings(**job["settings"]))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
