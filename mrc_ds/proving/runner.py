"""`mrc-ds prove`: runs each piece in a process of its own, and keeps what it found for the next call."""

import logging
import math
import pickle
import platform
import time
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from importlib.metadata import version
from pathlib import Path

from mrc_ds import __version__
from mrc_ds.data.download import download, files_of
from mrc_ds.proving.pieces import DEFAULT_SHAPES, Piece, all_pieces
from mrc_ds.proving.report import Row, report
from mrc_ds.proving.workloads import GPU, MODEL, SHAPES, Options, child_environment, local_model
from mrc_ds.runs.ownership import Guard, is_ours
from mrc_ds.system import ranks, signals
from mrc_ds.system.children import run_child
from mrc_ds.system.errors import UserError, check_format, suggest
from mrc_ds.system.files import locked, read_stored_json, remove, require_writable, write_json
from mrc_ds.system.text import require_file
from mrc_ds.training.speedups.verdicts import machine

log = logging.getLogger(__name__)

PROOF_FORMAT = 1
CHILD = "mrc_ds.proving.pieces"
PIECE_SECONDS, GRACE_SECONDS = 440, 30  # together under eight minutes
_SETTLED = ("pass", "missed", "measured")  # a piece that only skipped is tried again, as what it lacked may be there


def _is_proof(path: Path) -> bool:
    try:
        return {"format_version", "machine", "pieces"} <= set(read_stored_json(path))
    except (UserError, OSError, TypeError):
        return False


class Proof:
    """The folder of `--output_dir`."""

    def __init__(self, path: Path, pieces: Sequence[Piece], guard: Guard) -> None:
        self.path, self.pieces, self.scratch, self.guard = path, pieces, path / ".scratch", guard
        self.results, self.report = path / "proof.json", path / "report.md"
        outputs = [self.results, self.report, self.scratch, *map(self.log_of, pieces)]
        guard.check(outputs, self._is_ours)
        self.machine = {name: str(value) for name, value in machine(ranks.device()).items() if value}
        self.machine |= {} if GPU else {"CPU": platform.machine()}
        self.machine |= {name: version(name) for name in ("transformers", "deepspeed")} | {"mrc-ds": __version__}
        self.rows: dict[str, list[Row]] = {}
        if _is_proof(self.results):
            stored = read_stored_json(self.results)
            check_format(stored.get("format_version"), PROOF_FORMAT, self.results)
            if stored["pieces"] and stored["machine"] != self.machine:  # a login node leaves none
                raise UserError(f"{path} has the results of another card or version. Choose another --output_dir.")
            self.rows = {name: [Row(**row) for row in rows] for name, rows in stored["pieces"].items()}

    def _is_ours(self, path: Path) -> bool:
        """`proof.json` is written before the rest, and vouches for it. A report that has been edited is the user's."""
        return _is_proof(self.results) and (path != self.report or is_ours(path))

    def log_of(self, piece: Piece) -> Path:
        return self.path / "logs" / f"{piece.name}.log"

    def has(self, piece: Piece, *results: str) -> bool:
        return any(row.result in results for row in self.rows.get(piece.name, ()))

    def write(self) -> str:
        pieces = {name: [row._asdict() for row in rows] for name, rows in self.rows.items()}
        write_json(self.results, {"format_version": PROOF_FORMAT, "machine": self.machine, "pieces": pieces})
        names = dict.fromkeys([*(piece.name for piece in self.pieces), *self.rows])
        rows = [row for name in names for row in self.rows.get(name, ())]
        text = report(self.machine, rows, [name for name in names if name not in self.rows], GPU)
        self.guard.write_text(self.report, text)
        return text


def prove(
    folder: Path,
    *,
    only: Sequence[str] = (),
    shapes: Sequence[str] = (),
    minutes: float | None = None,
    model: str | None = None,
    train: str | None = None,
    dev: str | None = None,
    overwrite: bool = False,
) -> tuple[str, bool]:
    """The report, and whether none of the chosen pieces has failed."""
    deadline = time.monotonic() + (math.inf if minutes is None else max(60 * minutes - GRACE_SECONDS, 30 * minutes))
    if minutes is not None and minutes < 0:
        raise UserError(f"--minutes must be at least 0, not {minutes:g}.")
    if ranks.size() > 1:
        raise UserError("`mrc-ds prove` starts its own processes. Run it once, without a launcher.")
    for shape in set(shapes) - set(SHAPES):
        raise UserError(f"--shapes: there is no {shape}, only {', '.join(SHAPES)}.{suggest(shape, SHAPES)}")
    pieces = all_pieces(shapes or DEFAULT_SHAPES)
    chosen = _chosen(pieces, only)
    for file in filter(None, (train, dev)):
        require_file(Path(file))
    given_model = local_model(model) if model else None
    folder = folder.resolve()
    require_writable(folder / "proof.json")
    with signals.deferred(), locked(folder / ".lock", busy=f"Another `mrc-ds prove` is writing to {folder}."):
        proof = Proof(folder, pieces, Guard([model, train, dev], overwrite))
        # What has not run comes first, so that a piece that always fails cannot use up every call.
        to_run = [piece for piece in chosen if piece.name not in proof.rows]
        to_run += [piece for piece in chosen if proof.has(piece, "fail") or not proof.has(piece, *_SETTLED)]
        to_run = list({piece.name: piece for piece in to_run}.values())
        options, lacks = _fetch(proof, {need for piece in to_run for need in piece.needs}, given_model, train, dev)
        if minutes == 0 and lacks:
            raise UserError("\n".join(lacks.values()))
        text = proof.write()
        for piece in to_run:
            if time.monotonic() >= deadline:
                break
            lacking = [Row(piece.name, "skip", detail=lacks[need]) for need in piece.needs if need in lacks]
            rows = lacking[:1] or _run(piece, options, proof.log_of(piece), deadline)
            signals.stop_if_asked()
            if rows:
                proof.rows[piece.name] = rows
                text = proof.write()
        if all(piece.name in proof.rows for piece in chosen) and not any(proof.scratch.glob("pieces/*")):
            remove(proof.scratch)
    return text, not any(proof.has(piece, "fail") for piece in chosen)


def _chosen(pieces: Sequence[Piece], only: Sequence[str]) -> list[Piece]:
    names = [piece.name for piece in pieces]
    for pattern in only:
        if not any(fnmatch(name, pattern) for name in names):
            raise UserError(f"--only {pattern} is none of: {', '.join(names)}.{suggest(pattern, names)}")
    return [piece for piece in pieces if not only or any(fnmatch(piece.name, pattern) for pattern in only)]


def _fetch(
    proof: Proof, needs: set[str], model: Path | None, train: str | None, dev: str | None
) -> tuple[Options, dict[str, str]]:
    """Downloads only what is needed and not there. With the options, why something could not be had."""
    (train_file, train_url), (dev_file, dev_url), *_ = files_of("cmrc2018", proof.path / "data").items()
    lacks = {}
    try:
        model = model or (local_model(MODEL) if "model" in needs else None)
    except UserError as error:
        lacks["model"] = f"{error} Pass a copy as --model."
    try:
        for given, file, url in ((train, train_file, train_url), (dev, dev_file, dev_url)):
            if "data" in needs and not given:
                download(file, url)
    except UserError as error:
        lacks["data"] = f"{error} Pass copies as --train_file and --validation_file."
    files = Path(train or train_file).resolve(), Path(dev or dev_file).resolve()
    return Options((model or Path(MODEL)).resolve(), *files, proof.scratch, proof.scratch / "encoders"), lacks


def _run(piece: Piece, options: Options, output: Path, deadline: float) -> list[Row]:
    """No rows if this call has to end first."""
    scratch = options.scratch / "pieces" / piece.name
    job, result = scratch / "job.pickle", scratch / "rows.json"
    if not piece.resumes:
        remove(scratch)
    for folder in (scratch, output.parent):
        folder.mkdir(parents=True, exist_ok=True)
    job.write_bytes(pickle.dumps((piece.run, replace(options, scratch=scratch))))
    env = child_environment() | {"HF_HUB_OFFLINE": "1"}
    while True:
        log.info("Running %s.", piece.name)
        until, before = min(time.monotonic() + PIECE_SECONDS, deadline), _progress(scratch)
        ending = run_child(
            CHILD, [job, result], env=env, output=output, is_late=partial(_is_past, until), grace_seconds=GRACE_SECONDS
        )
        if result.exists():
            rows = [Row(**row) for row in read_stored_json(result)]
        elif signals.received() or (ending.stopped and until == deadline):
            return []
        elif ending.stopped and piece.resumes and _progress(scratch) != before:
            continue
        else:
            rows = [Row(piece.name, "fail", detail=f"{ending.cause} (see logs/{output.name})")]
        remove(scratch)
        return rows


def _is_past(moment: float) -> bool:
    return time.monotonic() > moment


def _progress(scratch: Path) -> list[Path]:
    return sorted(scratch.glob("*/checkpoints/*"))
