"""`mrc-ds index`: makes an index, or brings it up to date.

An update is one commit, so a kill leaves the index as it was, and those who search it see the old or the new. A first
build commits as it goes, so that the same command goes on after a kill.
"""

import json
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mrc_ds.search.index import FACTS, INDEX_FORMAT, VECTORS, WORDS, facts_of, open_words
from mrc_ds.search.sources import units_of
from mrc_ds.search.vectors import VectorIndex
from mrc_ds.search.words import WRITER_BYTES
from mrc_ds.settings.groups import FileSettings
from mrc_ds.system.errors import UserError
from mrc_ds.system.files import is_leftover, locked, remove, require_writable, write_json, writing_to
from mrc_ds.system.logs import quietly

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_COMMITS = 30
_EMBEDDED_AT_ONCE = 1024


def build_index(
    given: Sequence[Path],
    folder: Path,
    settings: FileSettings,
    embedding_model: str | None = None,
    *,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Returns a summary."""
    require_writable(folder / FACTS)
    sources = [os.path.abspath(path) for path in given]
    if embedding_model and os.path.exists(embedding_model):
        embedding_model = os.path.abspath(embedding_model)
    if (stored := facts_of(folder)) is None and folder.exists():
        if any(path.name != ".lock" and not is_leftover(path) for path in folder.iterdir()):
            raise UserError(f"{folder} is not empty, and is no index. Choose another --output_dir.")
    elif stored and not overwrite:
        _refuse_another(folder, stored, sources, embedding_model)
    known: set[str] = set()
    units = units_of(given, known, settings, folder)
    with locked(folder / ".lock", busy=f"Another job is writing the index {folder}."), writing_to(folder):
        if stored is None or overwrite:
            with quietly():  # a first look, before an earlier index is lost
                has_passages = any(unit.passages for unit in units_of(given, known, settings, folder))
            if not has_passages:
                raise UserError(f"{', '.join(map(str, given))} holds no passage, so the index would be empty.")
            facts = {"format_version": INDEX_FORMAT, "sources": sources, "is_whole": False}
            facts |= {"embedding_model": embedding_model, "probe": None}
        else:
            facts = stored | {"sources": sources}
        vectors = _prepare(folder, facts, is_new=stored is None or overwrite, trust_remote_code=trust_remote_code)
        words = open_words(folder)
        known |= words.units()
        if vectors:
            vectors.keep_only(known)  # a killed job may have left others
        writer, wanted, problems, added = words.engine.writer(WRITER_BYTES, 1), set(), 0, 0
        waiting: list[tuple[str, str, str]] = []
        committed = time.monotonic()

        def commit() -> None:
            embed(at_least=0)
            writer.commit()

        def embed(at_least: int) -> None:
            if vectors and len(waiting) >= at_least:
                vectors.add(waiting)
                waiting.clear()

        try:
            for unit in units:
                problems += bool(unit.problem)
                if unit.key in known or unit.key in wanted or not unit.passages:
                    wanted |= {unit.key} & known
                    continue
                wanted.add(unit.key)
                for number, passage in enumerate(unit.passages):
                    text = " ".join(filter(None, [str(passage.metadata.get("title") or ""), passage.text]))
                    row = json.dumps(vars(passage), default=str).encode()
                    writer.add_document(words.entry(text, unit.key, number, row))
                    waiting += [(f"{unit.key}:{number}", unit.key, text)] * bool(vectors)
                added += len(unit.passages)
                embed(_EMBEDDED_AT_ONCE)
                if time.monotonic() - committed > _SECONDS_BETWEEN_COMMITS:
                    log.info("Indexing: %d new passages so far.", added)
                    committed = time.monotonic()
                    if not facts["is_whole"]:
                        commit()
            if not wanted:
                raise UserError(f"{', '.join(map(str, given))} holds no passage. The index stays as it is.")
            for key in known - wanted:
                writer.delete_documents_by_term("unit", key)
            before = len(words) if facts["is_whole"] else None
            commit()
        finally:
            writer.wait_merging_threads()  # which also drops what was not committed, and frees the engine's lock
        if vectors:
            vectors.keep_only(wanted)
            vectors.settle()
        write_json(folder / FACTS, facts | {"is_whole": True})
        words.engine.reload()
    removed = 0 if before is None else before + added - len(words)
    return {"output_dir": str(folder), "passages": len(words), "added": added, "removed": removed, "problems": problems}


def _refuse_another(folder: Path, stored: dict[str, Any], sources: list[str], embedding_model: str | None) -> None:
    """A source that has gone may have been moved, so any may take its place."""
    cure = "Choose another --output_dir, or pass --overwrite."
    if left_out := [source for source in stored["sources"] if source not in sources and os.path.exists(source)]:
        raise UserError(f"{folder} is the index of {left_out[0]}, whose passages would be lost. {cure}")
    if embedding_model and embedding_model != stored["embedding_model"]:
        made_with = (
            f"the embedding model {stored['embedding_model']}" if stored["embedding_model"] else "no embedding model"
        )
        raise UserError(f"{folder} was made with {made_with}, not with {embedding_model}. {cure}")


def _prepare(folder: Path, facts: dict[str, Any], is_new: bool, trust_remote_code: bool) -> VectorIndex | None:
    """The model is loaded before an earlier index is cleared away, so a wrong name costs nothing."""
    model = facts["embedding_model"]
    vectors = VectorIndex(model, facts["probe"], folder, trust_remote_code) if model else None
    if is_new:
        facts["probe"] = vectors and vectors.probe
        write_json(folder / FACTS, facts)
        for part in (WORDS, VECTORS):
            remove(folder / part)
    (folder / WORDS).mkdir(exist_ok=True)
    return vectors and vectors.opened(folder / VECTORS, may_be_new=not facts["is_whole"])
