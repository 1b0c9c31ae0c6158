"""Made-up questions whose answers are lists, which a tiny random encoder learns in a few dozen steps."""

import random
from functools import cache

from mrc_ds import Settings, fit
from mrc_ds.data.examples import Example, Reference
from mrc_ds.data.formats.output import write_examples
from tests.support.files import quick_settings

FRUITS = ("苹果", "香蕉", "葡萄", "西瓜", "橙子", "荔枝")
_OTHER = ("今天下雨", "他很早出门", "路上没有人", "店还开着")


def shopping(count, seed=0):
    """One question in three has a single span, and the others have two or three. A passage fills several windows."""
    rng, examples = random.Random(seed), []
    for number in range(count):
        fruits = rng.sample(FRUITS, 1 + number % 3)
        pieces = [*(f"买了{fruit}" for fruit in fruits), *rng.choices(_OTHER, k=5)]
        rng.shuffle(pieces)
        context = "，".join(pieces) + "。"
        parts = sorted((Reference(fruit, context.index(fruit)) for fruit in fruits), key=lambda part: part.start)
        examples.append(Example(f"{seed}-{number}", "买了什么", context).with_answers([parts]))
    return examples


DEV = shopping(18, seed=1)


@cache
def tagger_run(tiny):
    """A finished run that answers all of `DEV`, which lies beside it as dev.jsonl. Tests share it, unchanged."""
    (folder := tiny.parent.parent / "tagger").mkdir()
    write_examples(folder / "train.jsonl", shopping(90))
    write_examples(folder / "dev.jsonl", DEV)
    files = {"train_file": str(folder / "train.jsonl"), "validation_file": str(folder / "dev.jsonl")}
    training = {"max_seq_length": 32, "max_steps": 80, "batch_size": 12, "keep_checkpoints": True}
    fit(Settings(**quick_settings(tiny, folder / "run", **files, **training)))
    return folder / "run"
