"""How well questions are answered over a collection. Each part prints lines of JSON.

    python -m benchmarks.collection PART DATA SCRATCH [--questions 400]

DATA has the folders squad, cmrc2018 and covid-qa.
"""

import argparse
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from mrc_ds import Index, Reader, Settings, fit
from mrc_ds.answering.reader import examples_of
from mrc_ds.data.examples import Example, Kind
from mrc_ds.data.formats.output import write_examples
from mrc_ds.data.passages import Passage
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.scoring.metrics import Scorer
from mrc_ds.search.building import build_index
from mrc_ds.settings.groups import FileSettings
from mrc_ds.system.memory import reuse_freed_tensors

READER = "distilbert/distilbert-base-cased-distilled-squad"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SQUAD = "squad/dev-v1.1.json.gz"
PRECISION: Literal["bf16", "fp32"] = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
Found = Iterator[dict[str, Any]]


def questions(path: Path, count: int | None = None) -> list[Example]:
    examples = [own for own in read_files([path], Use.SCORE).examples if own.kind is Kind.SPAN]
    return random.Random(0).sample(examples, count) if count else examples


def indexed(sources: Sequence[Path], folder: Path, embedder: str | None = None) -> Index:
    build_index(sources, folder, FileSettings(), embedder)
    return Index(folder)


def f1_of(examples: Sequence[Example], texts: Sequence[str]) -> np.ndarray:
    return 100 * np.array([Scorer("squad").score(*pair)[1] for pair in zip(examples, texts, strict=True)])


def on_its_own(reader: Reader, asked: Sequence[Example]) -> np.ndarray:
    answers = reader.answer([own.question for own in asked], [own.context for own in asked])
    return f1_of(asked, [answer.text for answer in answers])


def over(reader: Reader, asked: Sequence[Example], index: Index, count: int | None = None) -> np.ndarray:
    passages = [reader.search(index, own.question, count) for own in asked]
    found = reader.for_documents().answer_from([own.question for own in asked], passages, top_k=1)
    return f1_of(asked, ["".join(answer.text for answer in own) for own in found])


def gain(new: np.ndarray, old: np.ndarray) -> str:
    return f"{(new - old).mean():+.1f} ± {1.96 * (new - old).std() / len(new) ** 0.5:.1f}"


def is_right(passage: Passage, asked: Example) -> bool:
    """Whether it is the question's own, or the piece of that in which the answer starts."""
    label, end = asked.label, passage.offset + len(passage.text)
    return bool(label and asked.context[passage.offset : end] == passage.text and passage.offset <= label.start < end)


def recall(data: Path, scratch: Path, count: int) -> Found:
    cmrc = [data / "cmrc2018/dev.json.gz", data / "cmrc2018/train.json.gz"]
    for name, sources, embedder in (
        ("squad", [data / SQUAD], None),
        ("cmrc", cmrc, None),
        ("covid", [data / "covid-qa/all.json.gz"], None),
        ("dense", [data / SQUAD], EMBEDDER),
    ):
        index, asked = (
            indexed(sources, scratch / name, embedder),
            questions(sources[0], 5 * count if embedder else None),
        )
        right = np.zeros((len(asked), 10), bool)
        for row, own in zip(right, asked, strict=True):
            for place, passage in enumerate(index.search(own.question) if index.can_search(own.question) else ()):
                row[place] = is_right(passage, own)
        shares = {f"best_{most}": 100 * right[:, :most].any(axis=1).mean() for most in (1, 5, 10)}
        yield {"index": name, "passages": len(index), "questions": len(asked)} | shares


def squad(data: Path, scratch: Path, count: int) -> Found:
    reader, asked = Reader.from_pretrained(READER, precision=PRECISION), questions(data / SQUAD, count)
    index = indexed([data / SQUAD], scratch / "squad")
    yield {"right_passage": on_its_own(reader, asked).mean(), "collection": over(reader, asked, index).mean()}


def covid(data: Path, scratch: Path, count: int) -> Found:
    path = data / "covid-qa/all.json.gz"
    reader, asked = Reader.from_pretrained(READER, precision=PRECISION), questions(path, count)
    index = indexed([path], scratch / "covid")
    found = [index.search(own.question, 4) for own in asked]
    read = (examples_of(own.question, [one.text for one in four]) for own, four in zip(asked, found, strict=True))
    f1 = over(reader, asked, index, 4)
    yield {"read": "four passages", "f1": f1.mean(), "windows": sum(map(reader.count_windows, read)) / count}
    whole = on_its_own(reader, asked)
    yield {"read": "its own paper", "f1": whole.mean(), "windows": reader.count_windows(asked) / count}
    yield {"gain": gain(f1, whole)}
    held = np.array([any(is_right(one, own) for one in four) for own, four in zip(asked, found, strict=True)])
    for name, part in (("the search found it", held), ("it did not", ~held)):
        figures = {"questions": int(part.sum()), "four_passages": f1[part].mean(), "own_paper": whole[part].mean()}
        yield {"where": name, "gain": gain(f1[part], whole[part])} | figures


def negatives(data: Path, scratch: Path, count: int) -> Found:
    """Each arm trains on as many windows, in as many steps. Its confidence is fitted on other questions."""
    train, fitting = scratch / "train.jsonl", scratch / "fitting.jsonl"
    write_examples(train, questions(data / "squad/train-v2.0.cut.json.gz", 2000))
    drawn, index, scores = questions(data / SQUAD, count + 200), indexed([data / SQUAD], scratch / "squad"), {}
    write_examples(fitting, drawn[count:])
    arms: dict[str, dict[str, Any]] = {
        "negatives": {"negatives": 1},
        "plain": {"num_train_epochs": 2},
        "shared_softmax": {"techniques": "benchmarks.shared_softmax:SharedSoftmax", "batch_size": 8},
    }
    common: dict[str, Any] = {"model_name_or_path": READER, "num_train_epochs": 1, "batch_size": 16}
    common |= {"train_file": str(train), "validation_file": str(fitting), "precision": PRECISION}
    for name, own in arms.items():
        fit(Settings(**common | own, output_dir=str(scratch / name)))
        reader, asked = Reader.from_pretrained(scratch / name / "model", precision=PRECISION), drawn[:count]
        scores[name] = {"right_passage": on_its_own(reader, asked), "collection": over(reader, asked, index, 5)}
        yield {"arm": name} | {key: f1.mean() for key, f1 in scores[name].items()}
    for name in ("negatives", "shared_softmax"):
        yield {"gain_of": name} | {key: gain(f1, scores["plain"][key]) for key, f1 in scores[name].items()}


def main() -> None:
    parts = {part.__name__: part for part in (recall, squad, covid, negatives)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--questions", type=int, default=400)
    given = parser.parse_args()
    reuse_freed_tensors()
    given.scratch.mkdir(parents=True, exist_ok=True)
    for found in parts[given.part](given.data, given.scratch, given.questions):
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
