"""Which of the files in a folder mrc-ds wrote, told by their content."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mrc_ds.runs.folder import ResultFolder, RunFolder
from mrc_ds.system.files import is_leftover, read_stored_json
from mrc_ds.system.outputs import Guard, starts_with


def has_version(path: Path) -> bool:
    return "format_version" in read_stored_json(path)


def is_corpus(path: Path) -> bool:
    """From `mrc-ds translate` or `mrc-ds align`."""
    stored = read_stored_json(path)
    return "format_version" in stored and ("translation" in stored or "alignment" in stored)


def is_skipped_list(path: Path) -> bool:
    return starts_with(path, '{"file": ')


def is_model(path: Path) -> bool:
    """With nothing in it that a user has added."""
    files = (file for file in path.iterdir() if not is_leftover(file))
    ours = all(file.suffix in (".json", ".safetensors") or file.name == "README.md" for file in files)
    return ours and "mrc_ds" in read_stored_json(path / "config.json")


def _has_our_logits(folder: ResultFolder) -> bool:
    try:
        with safe_open(folder.logits, "numpy") as file:
            return "abstains" in (file.metadata() or {})
    except SafetensorError:
        return False


def _has_our_candidates(folder: ResultFolder) -> bool:
    with folder.nbest.open(encoding="utf-8") as file:
        row = json.loads(file.readline())
    return list(row) == ["id", "candidates"] and all("confidence" in answer for answer in row["candidates"])


def _is_result(path: Path) -> bool:
    """The logits are written first, and vouch for the files that have no mark of their own. Answers from several
    passages have no logits, so their candidates do that."""
    folder = ResultFolder(path.parent)
    if path == folder.skipped:
        return is_skipped_list(path)
    if path == folder.metrics and not has_version(path):
        return False
    if folder.logits.exists():
        return _has_our_logits(folder)
    return path != folder.questions and _has_our_candidates(folder)


def check_results(folder: Path, guard: Guard) -> None:
    guard.check(ResultFolder(folder).result_files(), _is_result)


def check_run(run: RunFolder, further_sets: Iterable[str], guard: Guard, config_file: str | None = None) -> None:
    """The settings may come from the run's own run.yaml, which it writes again."""
    begun = run.has_begun()
    records = [run.status, run.settings, run.log, run.evaluations, run.speedups, run.checkpoints]
    results = [file for folder in (run, *map(run.further, further_sets)) for file in folder.result_files()]

    def is_ours(path: Path) -> bool:
        return begun and (path in records or (is_model(path) if path == run.model else _is_result(path)))

    Guard([config_file]).spare_inputs(path for path in records if not (begun and path == run.settings))
    guard.check([*records, run.model, *results], is_ours)
