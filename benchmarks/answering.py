"""From text to answer on the CPU: int8's speed, several passages, confidence, and the server's rate and memory.

    python -m benchmarks.answering xquad.en.json SCRATCH [speed passages confidence server memory] [--questions N]

Each part prints one line of JSON. SCRATCH keeps the exported model between calls.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import psutil

from mrc_ds.analysis.confidence_fit import calibration_error
from mrc_ds.analysis.tuner import tune_run
from mrc_ds.answering.prediction import predict
from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.scoring.confidence import confident_answers
from mrc_ds.scoring.metrics import Scorer, summary
from mrc_ds.settings.groups import MetricSettings

MODEL = "distilbert/distilbert-base-cased-distilled-squad"
MRC_DS = [sys.executable, "-m", "mrc_ds"]
SCORER = Scorer("squad")
CLIENTS = 16


def scores(examples: Sequence[Example], texts: Sequence[str]) -> dict[str, Any]:
    return summary([SCORER.score(*pair) for pair in zip(examples, texts, strict=True)])


def sample(examples: list[Example], count: int) -> list[Example]:
    return random.Random(0).sample(examples, min(count, len(examples)))


def plain_transformers() -> Callable[[str, str], str]:
    """The model's best span of at most 64 tokens, with as little around it as can be."""
    import torch
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(MODEL).eval(), AutoTokenizer.from_pretrained(MODEL)

    @torch.inference_mode()
    def answer(question: str, context: str) -> str:
        inputs = tokenizer(question, context, truncation="only_second", max_length=512, return_tensors="pt")
        output = model(input_ids=inputs.input_ids)
        passage = [place for place, text in enumerate(inputs.sequence_ids()) if text == 1]
        spans = output.start_logits[0, passage, None] + output.end_logits[0, passage]
        allowed = torch.ones_like(spans, dtype=torch.bool).triu().tril(63)
        first, last = divmod(int(spans.masked_fill(~allowed, -torch.inf).argmax()), len(passage))
        return context[inputs.token_to_chars(passage[first]).start : inputs.token_to_chars(passage[last]).end]

    return answer


def speed(examples: list[Example], int8: Path) -> dict[str, Any]:
    """One question at a time. The two take turns, ten questions each, so that other jobs slow both alike.

    On a few hundred questions the change in F1 is off by as much as a point. On a busy machine, set OMP_NUM_THREADS=1
    and go by the CPU time.
    """
    reader, asked, count = Reader.from_pretrained(int8), examples, len(examples)
    ways = {"transformers": plain_transformers(), "int8": lambda *pair: reader.answer(*pair).text}
    texts: dict[str, list[str]] = {name: [] for name in ways}
    seconds = {name: np.zeros(2) for name in ways}  # by the clock, and of the CPU
    for way in ways.values():
        way(asked[0].question, asked[0].context)
    for first in range(0, count, 10):
        for name, way in ways.items():
            start = np.array([time.perf_counter(), time.process_time()])
            texts[name] += [way(example.question, example.context) for example in asked[first : first + 10]]
            seconds[name] += np.array([time.perf_counter(), time.process_time()]) - start
    times = {name: dict(zip(("ms", "cpu_ms"), 1000 * seconds[name] / count, strict=True)) for name in ways}
    ratio, cpu_ratio = seconds["transformers"] / seconds["int8"]
    return {"ratio": ratio, "cpu_ratio": cpu_ratio} | {name: times[name] | scores(asked, texts[name]) for name in ways}


def passages(examples: list[Example], int8: Path, count: int = 120) -> dict[str, Any]:
    """The nine others are drawn from all passages, or are first the rest of the question's own article."""
    reader, rng, asked = Reader.from_pretrained(int8), random.Random(1), sample(examples, count)
    articles = {example.context: example.article for example in examples}
    texts: dict[str, list[str]] = {"alone": [], "among_random": [], "among_its_article": []}
    for example in asked:
        others = rng.sample([context for context in articles if context != example.context], len(articles) - 1)
        near = sorted(others, key=lambda context: articles[context] != example.article)
        for own, wrong in zip(texts.values(), ([], others[:9], near[:9]), strict=True):
            (best,) = reader.answer_from(example.question, [*wrong, example.context], top_k=1)
            own.append(best.text)
    return {name: scores(asked, own) for name, own in texts.items()}


def confidence(examples: list[Example], int8: Path, count: int = 200) -> dict[str, Any]:
    """Tuned on `count` questions of every second article, and tried on all those of the others."""
    articles = list(dict.fromkeys(example.article for example in examples))
    tuning, tried = ([e for e in examples if e.article in articles[half::2]] for half in (0, 1))
    rng, contexts = random.Random(2), sorted({example.context for example in tried})
    tried[::2] = [replace(e, context=rng.choice([c for c in contexts if c != e.context])) for e in tried[::2]]
    with TemporaryDirectory() as scratch:
        results, tuned = Path(scratch, "results"), Path(scratch, "tuned")
        predict(Reader.from_pretrained(int8), sample(tuning, count), [], results, MetricSettings())
        reported = tune_run(results, None, int8, store=True, output=tuned)["confidence"]
        readers = {"untuned": Reader.from_pretrained(int8), "tuned": Reader.from_pretrained(tuned)}
    logits = readers["tuned"].logits(tried)
    assert logits is not None
    found = {"tune_reported": reported, "total": len(tried)}
    for name, reader in readers.items():
        decoded = confident_answers(logits, tried, reader.spec.answers, reader.spec.calibration)
        best = [answers[0] for answers in decoded.answers]
        right = np.array([SCORER.score(e, answer.text).exact_match for e, answer in zip(tried, best, strict=True)])
        found[name] = calibration_error(np.array([answer.confidence for answer in best]), right)
    return found | {"probability": calibration_error(np.array([answer.probability for answer in best]), right)}


@contextmanager
def served(int8: Path) -> Iterator[tuple[Callable[[str, dict[str, Any]], None], psutil.Process]]:
    """Yields a function that posts a body to a path, and the server's process."""
    with subprocess.Popen([*MRC_DS, "serve", str(int8), "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        url = process.stdout.readline().strip()

        def post(path: str, body: dict[str, Any]) -> None:
            with urlopen(url + path, json.dumps(body).encode()) as reply:
                json.load(reply)

        try:
            yield post, psutil.Process(process.pid)
        finally:
            process.terminate()


def server(examples: list[Example], int8: Path, count: int = 128, turns: int = 2) -> dict[str, Any]:
    """Questions a second, and the same for a second of CPU time. The clients run on the same cores, and count too."""
    reader, asked = Reader.from_pretrained(int8), sample(examples, count)
    with served(int8) as (post, process), ThreadPoolExecutor(CLIENTS) as pool:

        def now() -> np.ndarray:
            return np.array([time.perf_counter(), time.process_time() + sum(process.cpu_times()[:2])])

        ways: dict[str, Callable[[list[Example]], Any]] = {
            "reader": lambda own: reader.answer([e.question for e in own], [e.context for e in own]),
            "/": lambda own: list(
                pool.map(lambda e: post("/", {"inputs": {"question": e.question, "context": e.context}}), own)
            ),
            "/answer": lambda own: list(
                pool.map(lambda e: post("/answer", {"question": e.question, "passages": [e.context]}), own)
            ),
        }
        seconds = {name: np.zeros(2) for name in ways}
        for turn in range(turns + 1):  # the first warms up
            for name, way in ways.items():
                start = now()
                way(asked if turn else asked[:4])
                seconds[name] += (now() - start) * bool(turn)
    ratios = {name: dict(zip(("ratio", "cpu_ratio"), seconds["reader"] / seconds[name], strict=True)) for name in ways}
    return {name: {"rate": turns * len(asked) / seconds[name][0], **ratios[name]} for name in ways}


def memory(examples: list[Example], int8: Path) -> dict[str, Any]:
    """How far the server's peak memory has risen, in MB, after texts that are too long, and one that just fits."""
    text, found = (
        " ".join(dict.fromkeys(example.context for example in examples if example.context.isascii())) * 100,
        {},
    )
    with served(int8) as (post, process), ThreadPoolExecutor(CLIENTS) as pool:

        def peak() -> float:
            status = Path(f"/proc/{process.pid}/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) / 1024

        def ask(length: int) -> int:
            try:
                post("/answer", {"question": examples[0].question, "passages": [text[:length]]})
            except HTTPError as refusal:
                return refusal.code
            return 200

        ask(5000)
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Forgets the peak from loading the model.
        before = peak()
        for length, clients in ((980_000, CLIENTS), (400_000, 1)):
            statuses = sorted(set(pool.map(ask, [length] * clients)))
            found[f"{clients} x {length} characters"] = {"statuses": statuses, "mb": peak() - before}
    return found


PARTS: dict[str, Callable[..., dict[str, Any]]] = {
    part.__name__: part for part in (speed, passages, confidence, server, memory)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="English XQuAD")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--questions", type=int, help="use a random sample of so many")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"There is no part {unknown[0]}. There are: {', '.join(PARTS)}.")
    examples, int8 = read_files([options.data], Use.SCORE).examples, options.scratch / "int8"
    examples = sample(examples, options.questions) if options.questions else examples
    if not int8.exists():
        export = ["export", MODEL, "--format", "onnx", "--int8", "--output_dir", str(int8)]
        subprocess.run([*MRC_DS, *export], stdout=sys.stderr, check=True)
    for name in options.parts:
        print(json.dumps({name: PARTS[name](examples, int8)}), flush=True)


if __name__ == "__main__":
    main()
