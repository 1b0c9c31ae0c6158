"""One job of ours, in its own process: the real `fit`, then prediction from a file."""

import json
import time
from pathlib import Path

from mrc_ds.answering import prediction
from mrc_ds.answering.reader import Reader
from mrc_ds.proving.workloads import child_job, peak_memory
from mrc_ds.runs.folder import RunFolder
from mrc_ds.settings.groups import MetricSettings, Settings
from mrc_ds.system.files import read_journal, read_stored_json
from mrc_ds.system.memory import reuse_freed_tensors
from mrc_ds.training.fit import fit
from mrc_ds.training.speedups.verdicts import as_for_a_long_job


def main() -> None:
    job = child_job()
    settings, run = Settings(**job["settings"]), Path(job["settings"]["output_dir"])
    reuse_freed_tensors()  # as the commands do
    with as_for_a_long_job():
        fit(settings)
    whole, memory, rows = time.time() - job["launched"], peak_memory(), read_journal(run / "log.jsonl")
    steps = [row["step"] for row in rows]
    seconds = [
        (step - before) * settings.batch_size / row["windows_per_second"]
        for before, step, row in zip([0, *steps], steps, rows, strict=False)
    ]
    reader = Reader.from_pretrained(run / "model", batch_size=settings.per_device_eval_batch_size)
    start = time.time()
    files = tuple(settings.validation_file.values())
    examples, _ = prediction.read_questions(files, settings.validation_translations, settings.max_eval_samples)
    prediction.predict(reader, examples, [], run / "predicted", MetricSettings())
    record = RunFolder(run).speedups
    result = {
        "start_up": (run / "log.jsonl").stat().st_mtime - sum(seconds) - job["launched"],
        "intervals": dict(zip(steps, seconds, strict=True)),
        "whole": whole,
        "chosen": list(read_stored_json(record)["used"]) if record.exists() else [],
        "predict": time.time() - start,
    }
    print(json.dumps(result | memory))


if __name__ == "__main__":
    main()
