"""Which of the files in a folder mrc-ds wrote, told by their content."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mrc_ds.runs.folder import ResultFolder, RunFolder
from mrc_ds.system.errors import UserError, check_format
from mrc_ds.system.files import (
    file_digest,
    is_leftover,
    keep_mode,
    put_in_place,
    read_journal,
    read_stored_json,
    real,
    write_json,
    writing_to,
)
from mrc_ds.system.outputs import Guard, free_name, is_sealed, scratch_for, starts_with

log = logging.getLogger(__name__)

DIGESTS_FORMAT = 1
_MODEL_FILE = re.compile(r"README\.md|model\.safetensors|config\.json|\w*(token|vocab)\w*\.json")


def has_version(path: Path) -> bool:
    return "format_version" in read_stored_json(path)


def is_corpus(path: Path) -> bool:
    """From `mrc-ds translate` or `mrc-ds align`."""
    stored = read_stored_json(path)
    return "format_version" in stored and ("translation" in stored or "alignment" in stored)


def is_skipped_list(path: Path) -> bool:
    return starts_with(path, '{"file": ')


def is_model(path: Path) -> bool:
    """With nothing in it that a user has added, and its card as we wrote it."""
    files = (file for file in path.iterdir() if not is_leftover(file))
    ours = all(_MODEL_FILE.fullmatch(file.name) for file in files)
    card = path / "README.md"
    edited = card.exists() and is_sealed(card) is False
    return ours and not edited and "mrc_ds" in read_stored_json(path / "config.json")


def make_way_for_model(path: Path, guard: Guard) -> None:
    """A model replaces its whole folder, so what a user has put there during the training is first moved aside."""
    try:
        if not _is_empty(path):
            guard.spare_foreign([path], is_model)
    except UserError:
        kept = real(path).rename(free_name(real(path), "yours"))
        log.warning("%s held files of yours, which are now in %s.", path, kept)


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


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


def _follows_candidates(folder: ResultFolder) -> bool:
    best = {row["id"]: [answer["text"] for answer in row["candidates"]] for row in read_journal(folder.nbest)}
    return bool(read_stored_json(folder.predictions) == {id: next(iter(texts), "") for id, texts in best.items()})


def _is_result_without_digest(path: Path) -> bool:
    """Earlier releases kept no digests. Their logits vouch for the files that have no mark of their own, or for answers
    from several passages, the candidates do. A corrected prediction shows, as it is not its first candidate."""
    folder = ResultFolder(path.parent)
    if path == folder.skipped:
        return is_skipped_list(path)
    if path == folder.metrics and not has_version(path):
        return False
    if path == folder.predictions and not _follows_candidates(folder):
        return False
    if folder.logits.exists():
        return _has_our_logits(folder)
    return path != folder.questions and _has_our_candidates(folder)


def _digests(folder: ResultFolder) -> dict[str, str | None]:
    """By file name. None stands for a file that the last writer had no use for."""
    if not folder.digests.exists():
        return {}
    stored = read_stored_json(folder.digests)
    check_format(stored["format_version"], DIGESTS_FORMAT, folder.digests)
    return dict(stored["files"])


def _is_result(path: Path) -> bool:
    digests = _digests(ResultFolder(path.parent))
    return digests[path.name] == file_digest(path) if path.name in digests else _is_result_without_digest(path)


def check_results(folder: Path, guard: Guard) -> None:
    guard.check_files(ResultFolder(folder).result_files(), _is_result)


@contextmanager
def writing_results(
    path: Path, guard: Guard | None = None, *, files: Sequence[Path] | None = None
) -> Iterator[ResultFolder]:
    """Yields a scratch folder, whose result files then take the place of all those at `path`, or only of `files`.

    The old files go before the first new one comes, so a kill never leaves the results of two models together. With a
    `guard`, files that the user has made or edited meanwhile stay, and the new results are kept beside them.
    """
    folder = ResultFolder(path)
    places = [file for file in folder.result_files() if files is None or file in files]
    with writing_to(path), scratch_for(real(path) / "results") as scratch:
        yield ResultFolder(scratch)
        fresh = {place: new for place in places if (new := scratch / place.name).exists()}
        digests = {}
        with suppress(UserError, LookupError, TypeError):  # --overwrite may have let in a damaged list
            digests = _digests(folder)
        digests |= {place.name: file_digest(fresh[place]) if place in fresh else None for place in places}
        write_json(ResultFolder(scratch).digests, {"format_version": DIGESTS_FORMAT, "files": digests})
        try:
            if guard:
                guard.spare_foreign(places, _is_result)
        except UserError as error:
            kept = scratch.rename(free_name(real(path) / "results", "new"))
            raise UserError(f"{error} The new results are in {kept}.") from None
        for place in reversed(places):  # in this order, what a kill leaves of an earlier release's is known as ours
            if place in fresh:
                keep_mode(place, fresh[place])
            real(place).unlink(missing_ok=True)
        put_in_place(ResultFolder(scratch).digests, folder.digests)
        for place, new in fresh.items():
            put_in_place(new, place)


def check_run(run: RunFolder, further_sets: Iterable[str], guard: Guard, config_file: str | None = None) -> None:
    """The settings may come from the run's own run.yaml, which it writes again."""
    begun, status = run.has_begun(), run.read_status()
    finished = status is not None and status.state == "finished"
    records = [run.status, run.settings, run.log, run.evaluations, run.speedups, run.trained_on, run.checkpoints]
    results = [file for folder in (run, *map(run.further, further_sets)) for file in folder.result_files()]

    def is_ours(path: Path) -> bool:
        if finished:  # it writes nothing more, so its user may edit what they like
            return True
        if path in (run.model, run.checkpoints) and _is_empty(path):
            return True  # such as a link to another disk, made beforehand
        return begun and (path in records or (is_model(path) if path == run.model else _is_result(path)))

    Guard([config_file]).spare_inputs(path for path in records if not (begun and path == run.settings))
    guard.check([*records, run.model, *results], is_ours)
