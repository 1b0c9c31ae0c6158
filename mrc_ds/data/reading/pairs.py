"""Decides which record of a translation belongs to which question, and refuses where that is in doubt.

A parallel corpus says which texts it was made from, and is paired by those. Any other file is paired by id.
"""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import permutations
from pathlib import Path

import xxhash

from mrc_ds.data.entries import Entry, Listed, Listing, free_id, texts_digest
from mrc_ds.system.errors import UserError

log = logging.getLogger(__name__)

# An id such as SQuAD's is random, so two files that share it hold one question. Two files that share "7" need not.
_RANDOM_ID = re.compile(r"(?=.*[a-f])[0-9a-f-]{20,}")
_FILES_IN_ANY_ORDER = 3

Pairs = dict[Listed, Entry]
Originals = dict[str, str]  # for each id of a parallel corpus, the digest of the texts that were translated


def pair(files: Sequence[Listing], translation: Listing, language: str) -> Pairs:
    """The translation's record for each question of `files` that has one."""
    if translation.translation is not None:
        return _pair_with_corpus(files, translation)
    found = {file: _pair_with_original(file, translation, language) for file in files}
    pairs = _pair_by_id([file for file in files if found[file] is None], translation)
    return pairs | {listed: entry for part in found.values() for listed, entry in (part or {}).items()}


def _pair_with_corpus(files: Sequence[Listing], corpus: Listing) -> Pairs:
    """The corpus was made from these files, or from the same original as they were."""
    made_from = (corpus.translation or {}).get("data")
    siblings = [file for file in files if file.translation and file.translation.get("data") == made_from]
    originals = _originals(corpus, files)
    if originals is None or any(not entry.original for file in siblings for entry in file.entries):
        pairs = {listed: entry for file in siblings for listed, entry in _pair_by_id([file], corpus).items()}
        if pairs:
            return pairs
    if originals is None:
        _refuse_unless_part(corpus, files)
        return _pair_by_id(files, corpus)
    ours = {
        listed: [texts_digest(listed.entry.question, listed.entry.context), listed.entry.original]
        for listed in _listed(files)
    }
    theirs = {entry: [originals.get(entry.id), texts_digest(entry.question, entry.context)] for entry in corpus.entries}
    return _pair_by_digest(ours, theirs, corpus, made=corpus.name)


def _pair_with_original(file: Listing, translation: Listing, language: str) -> Pairs | None:
    """None unless `file` is a parallel corpus, and `translation` is what it was made from or claims to be."""
    if file.translation is None:
        return None
    theirs: dict[Entry, list[str | None]] = {e: [texts_digest(e.question, e.context)] for e in translation.entries}
    originals = _originals(file, [translation])
    in_source_language = language == file.translation.get("source")
    if originals is None:
        if in_source_language:
            _refuse_unless_part(file, [translation])
        return None
    if not in_source_language and set(originals.values()).isdisjoint(digests[0] for digests in theirs.values()):
        return None
    ours = {listed: [originals.get(listed.entry.id)] for listed in _listed([file])}
    return _pair_by_digest(ours, theirs, translation, made=file.name)


def _listed(files: Sequence[Listing]) -> Iterator[Listed]:
    return (Listed(file, entry) for file in files for entry in file.entries)


def _pair_by_digest(
    ours: dict[Listed, list[str | None]], theirs: dict[Entry, list[str | None]], translation: Listing, made: str
) -> Pairs:
    """Each side has the digests that stand for it. `made` names the side that was translated from the other."""
    index: dict[tuple[str, str | None], Entry] = {}
    for entry, digests in theirs.items():
        for digest in filter(None, digests):
            index.setdefault((digest, None), entry)
            index[digest, entry.id] = entry  # for a question that the data asks twice
    pairs: Pairs = {}
    for listed, digests in ours.items():
        keys = ((digest, id) for id in (listed.entry.id, None) for digest in filter(None, digests))
        if found := next((index[key] for key in keys if key in index), None):
            pairs[listed] = found
    known = {digest for digests in ours.values() for digest in digests if digest}
    unused = {entry.id for entry, digests in theirs.items() if known.isdisjoint(digests)}
    if changed := [listed for listed in ours if listed not in pairs and not unused.isdisjoint(_ids(listed))]:
        file, entry = changed[0]
        original = file.name if made == translation.name else translation.name
        raise _outdated(made, original, f"{len(changed)} of its questions differ, first question {entry.id}")
    return pairs


def _outdated(corpus: str, original: str, sign: str) -> UserError:
    return UserError(
        f"{corpus} was translated from another version of {original}, or from another file: {sign}. "
        f"Translate {original} again. If you know that each id still stands for the same question, "
        f"`mrc-ds convert {corpus}` writes a copy that is joined by id alone."
    )


def _originals(corpus: Listing, files: Sequence[Listing]) -> Originals | None:
    """A corpus of the first release has only one digest of all its data. If `files` give that digest, they tell."""
    if stated := {entry.id: entry.original for entry in corpus.entries if entry.original}:
        return stated
    wanted, ids = (corpus.translation or {}).get("data"), [entry.id for entry in corpus.entries]
    for rows in _possible_inputs(files, ids):
        digest, separator = xxhash.xxh3_128(b"["), ""
        for count, row in enumerate(rows, 1):  # `value_digest` of each beginning, as --max_samples translates one
            digest.update((separator + json.dumps(row)).encode())
            ended, separator = digest.copy(), ", "
            ended.update(b"]")
            if ended.hexdigest() == wanted:
                return {id: texts_digest(question, context) for id, question, context in rows[:count]}
    return None


def _possible_inputs(files: Sequence[Listing], ids: list[str]) -> Iterator[list[tuple[str, str, str]]]:
    """What `translate` may have read to give these ids: one of the files or several, in any order."""
    groups = [group for size in range(1, _FILES_IN_ANY_ORDER + 1) for group in permutations(files, size)]
    if len(files) > _FILES_IN_ANY_ORDER:
        groups = [tuple(files), *((file,) for file in files)]
    for group in groups:
        for numbered in (False, True):  # the first release did not know every name of an id, and numbered those rows
            taken: set[str] = set()
            rows = {}
            for file, entry in _listed(group):
                id = free_id(str(entry.number) if numbered else entry.id, Path(file.name).name, taken)
                rows[id] = id, entry.question, entry.context
            if taken.issuperset(ids):
                yield list(rows.values())
                translated = set(ids)
                yield [row for id, row in rows.items() if id in translated]  # less those that it skipped
                yield [rows[id] for id in ids]  # the data has been sorted since


def _refuse_unless_part(corpus: Listing, files: Sequence[Listing]) -> None:
    """The digest of all the data does not match. That proves nothing if `files` hold only a part of that data."""
    ids = {id for listed in _listed(files) for id in _ids(listed)}
    theirs = {entry.id for entry in corpus.entries}
    if ids.isdisjoint(theirs):
        return
    names = ", ".join(file.name for file in files)
    if ids >= theirs or any(id.isdigit() for id in ids & theirs):
        raise _outdated(corpus.name, names, "the digest that it stores is not that of these texts")
    log.warning("%s was translated from more than %s, so its digest cannot be checked.", corpus.name, names)


def _ids(listed: Listed) -> tuple[str, str]:
    return f"{Path(listed.file.name).name}:{listed.entry.id}", listed.entry.id


def _pair_by_id(files: Sequence[Listing], translation: Listing) -> Pairs:
    theirs = {entry.id: entry for entry in translation.entries}
    pairs: Pairs = {}
    claimed: dict[str, Listed] = {}
    for listed in _listed(files):
        file, ours = listed
        if (found := next((theirs[id] for id in _ids(listed) if id in theirs), None)) is None:
            continue
        if not (ours.has_id and found.has_id) and (ours.question, ours.context) != (found.question, found.context):
            lacking, entry = (translation, found) if ours.has_id else (file, ours)
            raise UserError(
                f"{translation.name} cannot be paired with {file.name}: record {entry.number} of {lacking.name} has "
                "no id, and paired by position, one missing row would shift every later translation. "
                "Give both files a column of ids, or make the translation with `mrc-ds translate`."
            )
        other_file, other = claimed.setdefault(found.id, listed)
        if (other.question, other.context) != (ours.question, ours.context) and not _RANDOM_ID.fullmatch(found.id):
            raise UserError(
                f"{translation.name}, question {found.id}: {other_file.name} and {file.name} each have another "
                f"question with this id, so it could translate either. Give the two files different ids, write those "
                f"of the second as {_ids(listed)[0]} in the translation, or give both files to `mrc-ds translate`."
            )
        pairs[listed] = found
    return pairs
