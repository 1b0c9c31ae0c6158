"""python -m benchmarks.translations.split SETS OUTPUT: the files to measure on. SETS is laid out as ../shared/data.

SQuAD's dev set is split by article, so that no passage is in two parts, in any language:

- `train`, `fit` and `machine` have SQuAD's English and its machine translation into Chinese;
- `human` has XQuAD's questions on the articles that were not machine-translated, in five languages;
- `choose` has XQuAD's questions on the articles of `fit`. The gate's unfitted numbers were chosen on these two.
"""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from mrc_ds.data.examples import Example
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.system.files import write_json_lines

LANGUAGES = ("en", "zh", "ar", "vi", "de")
_MOST_QUESTIONS = 400  # of `fit` and of `machine`


def with_wrong_passages(examples: Sequence[Example]) -> list[Example]:
    """Each question gets the next passage, which is mostly of the same article."""
    passages = list(dict.fromkeys(example.context for example in examples))
    following = dict(zip(passages, passages[1:] + passages[:1], strict=True))
    return [Example(example.id, example.question, following[example.context]) for example in examples]


def main(sets: Path, output: Path) -> None:
    def read(name: str) -> list[Example]:
        return [example for example in read_files([sets / f"{name}.json.gz"], Use.TRAIN).examples if example.references]

    def write(name: str, examples: Iterable[Example]) -> None:
        write_json_lines(output / f"{name}.jsonl", (example.to_row() for example in examples))

    write("squad", read("squad/train-v2.0.cut"))
    english, chinese = {example.id: example for example in read("squad/dev-v1.1")}, read("squad-zh/dev-v2.0")
    articles = list(dict.fromkeys(english[example.id].article for example in chinese))
    part_of = {article: {0: "fit", 3: "machine"}.get(number % 6, "train") for number, article in enumerate(articles)}
    for part in ("train", "fit", "machine"):
        own = [example for example in chinese if part_of[english[example.id].article] == part]
        if part != "train" and len(own) > _MOST_QUESTIONS:
            own = [own[number * len(own) // _MOST_QUESTIONS] for number in range(_MOST_QUESTIONS)]
        write(f"{part}.zh", own)
        write(f"{part}.en", (english[example.id] for example in own))

    xquad = {language: read(f"xquad/{language}") for language in LANGUAGES}
    for part, wanted in (("human", None), ("choose", "fit")):
        ids = {example.id for example in xquad["en"] if part_of.get(example.article) == wanted}
        for language, examples in xquad.items():
            write(f"{part}.{language}", (example for example in examples if example.id in ids))
        write(f"{part}.en.wrong", with_wrong_passages([example for example in xquad["en"] if example.id in ids]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
