"""The teachers' pass: a teacher reads the data once, on all ranks, and its opinions are cached beside the windows.

The questions are cut into parts of a fixed size. One rank reads a whole part, so the opinions do
not depend on the number of ranks or on where a job was stopped.
"""

import base64
import json
from collections.abc import Sequence
from contextlib import nullcontext

import xxhash
from safetensors.numpy import load, save

from mrc_ds import data, encoders, heads, modeling, outputs, scoring
from mrc_ds.data.examples import Example
from mrc_ds.data.windows.cache import cache_folder
from mrc_ds.modeling.logit_reader import LogitReader
from mrc_ds.settings.groups import Precision, Settings
from mrc_ds.system import memory, ranks
from mrc_ds.system.code import code_files, source_digests
from mrc_ds.system.files import file_digest, locked
from mrc_ds.system.journal import work_through
from mrc_ds.system.logs import quietly
from mrc_ds.training.techniques.teachers import opinions
from mrc_ds.training.techniques.teachers.opinions import Opinions
from mrc_ds.training.techniques.teachers.teacher import Teacher

QUESTIONS_IN_A_PART = 128


def opinions_of(teacher: Teacher, examples: Sequence[Example], settings: Settings) -> Opinions:
    """All ranks call this together, and all get the result. Only rank 0 needs to see the cache."""
    # fp16 is a reader's default on a GPU anyway. A wider precision is the cure for a teacher that overflows.
    precision = settings.precision if ranks.device().type == "cuda" and settings.precision != "fp16" else None
    asked = teacher.questions(examples)
    parts = {
        str(first): asked[first : first + QUESTIONS_IN_A_PART] for first in range(0, len(asked), QUESTIONS_IN_A_PART)
    }
    entry = ranks.on_main(lambda: cache_folder(settings.cache_dir) / _entry_name(teacher, asked, precision))
    readers: list[LogitReader] = []  # it is opened only if there is something left to read

    def read(keys: list[str]) -> dict[str, str]:
        with quietly() if readers else nullcontext():  # what the reader says of one part, it would say of each
            if not readers:
                readers.append(teacher.open(precision, settings.per_device_eval_batch_size, settings.trust_remote_code))
            logits = readers[0].logits(parts[keys[0]])
        assert logits is not None
        return {keys[0]: base64.b64encode(save(Opinions.of(logits, readers[0].spec.answers)._asdict())).decode()}

    with ranks.held_by_main(lambda: locked(entry.with_suffix(".lock"))):  # another seed's job waits, and reads nothing
        doing = f"The teacher {teacher.name}"
        done = work_through([[key] for key in parts], read, entry, doing, "questions", lambda key: len(parts[key]))
        readers.clear()
        memory.release()
        return ranks.on_main(lambda: Opinions.joined([Opinions(**load(base64.b64decode(done[key]))) for key in parts]))


def _entry_name(teacher: Teacher, asked: Sequence[Example], precision: Precision | None) -> str:
    """From all that the opinions follow from. Labels are no part of that, so mending one costs no second pass."""
    code = source_digests(opinions, data, encoders, heads, modeling, outputs, scoring)
    code += map(file_digest, code_files(teacher.spec.users_code if teacher.spec else ()))
    digest = xxhash.xxh3_128(json.dumps([teacher.digest(), precision, code]).encode())
    digest.update(str(QUESTIONS_IN_A_PART).encode())
    for e in asked:
        digest.update(json.dumps([e.question, e.context, e.translations], sort_keys=True).encode())
    return digest.hexdigest()
