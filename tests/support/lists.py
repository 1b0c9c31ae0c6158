"""Made-up questions whose answers are lists, which a tiny random encoder learns in a few dozen steps."""

import random

from mrc_ds.data.examples import Example, Reference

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
