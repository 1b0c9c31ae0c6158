"""The teachers' pass: a teacher reads the data once, on all ranks, and its opinions are cached beside the windows.

The questions are cut into parts of a fixed size. One rank reads a whole part, and rank 0 stores it at once. So a kill
costs each rank one part at most, and the opinions do not depend on the number of ranks or on where a job was stopped.
"""

import json
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from mrc_ds import data, encoders, heads, modeling, scoring
from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.data.windows.cache import cache_folder
from mrc_ds.settings.groups import Precision, Settings
from mrc_ds.settings.head import is_users_head
from mrc_ds.system import memory, ranks
from mrc_ds.system.code import code_files, source_digests
from mrc_ds.system.files import file_digest, locked, remove_leftovers, written_aside
from mrc_ds.system.logs import quietly
from mrc_ds.system.progress import progress
from mrc_ds.training.techniques.teachers import opinions
from mrc_ds.training.techniques.teachers.opinions import Opinions
from mrc_ds.training.techniques.teachers.teacher import Teacher

log = logging.getLogger(__name__)

QUESTIONS_IN_A_PART = 128


def opinions_of(teacher: Teacher, examples: Sequence[Example], settings: Settings) -> Opinions:
    """All ranks call this together, and all get the result. Only rank 0 needs to see the cache."""
    # fp16 is a reader's default on a GPU anyway. A wider precision is the cure for a teacher that overflows.
    precision = settings.precision if ranks.device().type == "cuda" and settings.precision != "fp16" else None
    asked = teacher.questions(examples)
    parts = [asked[first : first + QUESTIONS_IN_A_PART] for first in range(0, len(asked), QUESTIONS_IN_A_PART)]
    entry = ranks.on_main(lambda: cache_folder(settings.cache_dir) / _entry_name(teacher, asked, precision))
    with ranks.held_by_main(lambda: locked(entry.with_suffix(".lock"))):  # another seed's job waits, and reads nothing
        found = ranks.on_main(lambda: _stored_parts(entry, len(parts)))
        if missing := {number: part for number, part in enumerate(parts) if number not in found}:
            left = sum(map(len, missing.values()))
            log.info("The teacher %s reads %d of the %d training questions.", teacher.name, left, len(asked))
            found |= _read(teacher, missing, entry, precision, settings)
            memory.release()
        else:
            log.info("Using the answers of the teacher %s, cached in %s.", teacher.name, entry)
    return Opinions.joined([found[number] for number in range(len(parts))])


def _entry_name(teacher: Teacher, asked: Sequence[Example], precision: Precision | None) -> str:
    """From all that the opinions follow from. Labels are no part of that, so mending one costs no second pass."""
    users_heads = filter(is_users_head, teacher.spec.head.head.split("+")) if teacher.spec else ()
    code = [
        *source_digests(opinions, data, encoders, heads, modeling, scoring),
        *map(file_digest, code_files(users_heads)),
    ]
    digest = xxhash.xxh3_128(json.dumps([teacher.digest(), precision, code]).encode())
    digest.update(str(QUESTIONS_IN_A_PART).encode())
    for e in asked:
        digest.update(json.dumps([e.question, e.context, e.translations], sort_keys=True).encode())
    return digest.hexdigest()


def _path(entry: Path, number: int) -> Path:
    return entry / f"opinions-{number}.safetensors"


def _stored_parts(entry: Path, count: int) -> dict[int, Opinions]:
    """A part that is missing or damaged is simply read again, as scratch disks are purged file by file."""
    remove_leftovers(entry)
    found = {}
    for number in range(count):
        try:
            found[number] = Opinions(**load_file(_path(entry, number)))
        except (OSError, SafetensorError, TypeError):
            continue
    return found


def _store(entry: Path, parts: dict[int, Opinions]) -> None:
    for number, part in parts.items():
        with written_aside(_path(entry, number)) as aside:
            aside.write_bytes(save(part._asdict()))


def _read(
    teacher: Teacher, parts: dict[int, list[Example]], entry: Path, precision: Precision | None, settings: Settings
) -> dict[int, Opinions]:
    """The teacher is in memory only while this runs."""
    readers: list[Reader] = []

    def read_own(numbers: list[int]) -> dict[int, Opinions]:
        if ranks.rank() >= len(numbers):
            return {}
        with quietly() if readers else nullcontext():  # what the reader says of one part, it would say of each
            if not readers:
                readers.append(teacher.open(precision, settings.per_device_eval_batch_size, settings.trust_remote_code))
            logits = readers[0].logits(parts[numbers[ranks.rank()]])
        assert logits is not None
        return {numbers[ranks.rank()]: Opinions.of(logits, readers[0].spec.answers)}

    found, waiting = dict[int, Opinions](), list(parts)
    with progress("the teacher", sum(map(len, parts.values())), "questions") as advance:
        for first in range(0, len(waiting), ranks.size()):
            numbers = waiting[first : first + ranks.size()]
            fresh = {number: part for own in ranks.on_all(partial(read_own, numbers)) for number, part in own.items()}
            ranks.on_main(partial(_store, entry, fresh), may_take_long=False)
            found |= fresh
            advance(sum(len(parts[number]) for number in numbers))
    return found
