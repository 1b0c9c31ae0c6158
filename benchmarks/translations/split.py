"""python -m benchmarks.translations.split SETS OUTPUT: the files of the two chains. SETS is laid out as ../shared/data.

XQuAD is split by article, so that no passage of the test part is trained or tuned on, in any language.
"""

import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mrc_ds.data.examples import Example
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.system.files import write_json_lines

LANGUAGES = ("en", "zh", "ar", "vi", "de")


def part_of(article: int) -> str:
    return "test" if article % 4 == 0 else "tune" if article % 10 == 1 else "train"


def main(sets: Path, output: Path) -> None:
    def read(name: str) -> list[Example]:
        return read_files([sets / f"{name}.json.gz"], Use.TRAIN).examples

    def write(name: str, examples: Iterable[Example]) -> None:
        write_json_lines(output / f"{name}.jsonl", (example.to_row() for example in examples))

    write("squad", (example for example in read("squad/train-v2.0.cut") if example.references))
    write("drcd", read("drcd/dev"))
    write("cmrc", read("cmrc2018/train"))
    xquad = {language: read(f"xquad/{language}") for language in LANGUAGES}
    articles = list(dict.fromkeys(example.article for example in xquad["en"]))
    parts = {example.id: part_of(articles.index(example.article)) for example in xquad["en"]}
    for language, examples in xquad.items():
        for part in ("train", "tune", "test"):
            write(f"{part}.{language}", (example for example in examples if parts[example.id] == part))
    write("train.zh.unlabelled", (replace(e, references=None) for e in xquad["zh"] if parts[e.id] == "train"))

    for part in ("tune", "test"):
        english = [example for example in xquad["en"] if parts[example.id] == part]
        passages = list(dict.fromkeys(example.context for example in english))
        following = dict(zip(passages, passages[1:] + passages[:1], strict=True))  # mostly of the same article
        write(f"{part}.en.wrong", (Example(e.id, e.question, following[e.context]) for e in english))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
