"""`mrc-ds demo`: trains on the bundled sample through the `deepspeed` launcher, and answers unseen questions."""

import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from mrc_ds.runs.folder import RunFolder
from mrc_ds.runs.tables import score_cells, table
from mrc_ds.scoring.results import StoredResults
from mrc_ds.system.cache import sample_folder
from mrc_ds.system.errors import Failure

LANGUAGES = ("zh", "en", "ja")


def run_demo(output_dir: Path, flags: Mapping[str, str]) -> str:
    sample = sample_folder()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "config": sample / "demo.yaml",
        "train_file": ",".join(str(sample / f"train.{language}.json") for language in LANGUAGES),
        "validation_file": ",".join(f"{language}={sample}/dev.{language}.json" for language in LANGUAGES),
        "output_dir": output_dir,
        **flags,
    }
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", f"--master_port={port}", "--module", "mrc_ds.train"]
    if subprocess.run(
        [*launcher, *(f"--{k}={v}" for k, v in settings.items())], stdout=sys.stderr, check=False
    ).returncode:
        raise Failure("The demo's training failed. The cause is above.")

    run, lines, scores = RunFolder(output_dir), ["Answers on passages that the model has not trained on:"], []
    for language in LANGUAGES:
        results = StoredResults.open(run.path if language == LANGUAGES[0] else run.further(language).path).judged()
        scores.append([language, len(results.examples), *score_cells(results.metrics)])
        lines.append(f"\n{results.examples[0].context}")
        for example in results.examples[:4]:
            gold = example.label.text if example.label else ""
            lines.append(f"  {example.question}  →  {results.predictions[example.id]}  (expected: {gold})")
    ask = f'mrc-ds ask {run.model} --question "…" --context "…"'
    return "\n".join([*lines, "", table(["language", "questions", "EM", "F1"], scores), "", f"Ask your own: {ask}"])
