"""A teacher, a student of half its layers from labels alone, the same student taught, and that one in int8.

    python -m benchmarks.students TEACHER DATA OUTPUT [--test FILE] [--seeds 1,2,3] [FLAGS OF TRAIN…]
    python -m benchmarks.students TEACHER DATA OUTPUT … --speed

The first trains, exports and scores, and the same command resumes it. The second adds the answers a second, so run it
afterwards on a quiet machine. Both print the table, and write it to OUTPUT/table.md.

The two students see the same questions once, in the same order, so only the teacher sets them apart. No article of
the scored questions is trained on. Choose scored questions that the teacher was not trained on either.
"""

import argparse
import random
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mrc_ds import cli
from mrc_ds.analysis.comparison import compare
from mrc_ds.answering.reader import Reader
from mrc_ds.data.examples import Example
from mrc_ds.data.formats.output import write_examples
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.reading.sets import hold_out
from mrc_ds.runs.folder import ResultFolder
from mrc_ds.runs.spec import read_config
from mrc_ds.runs.tables import table
from mrc_ds.scoring.results import has_unanswerable
from mrc_ds.settings.groups import MetricSettings
from mrc_ds.system.files import read_stored_json, write_json, write_text
from mrc_ds.system.hub import model_folder

HELD_OUT = 0.25  # of the data, where no file of questions to score is given
QUESTIONS_IN_A_TURN = 8
NEVER = 1e6  # a threshold that no lead of "no answer" reaches


def mrc_ds(*words: object) -> None:
    print("mrc-ds", shlex.join(map(str, words)), file=sys.stderr, flush=True)
    with redirect_stdout(sys.stderr):
        cli.main(list(map(str, words)))


def choose_questions(given: argparse.Namespace, teacher: Reader) -> tuple[list[Example], list[Example]]:
    """Random ones to score, and as many of other articles to train on as fill `--tokens` of the teacher's windows."""
    rng, train = random.Random(0), read_files([given.data], Use.TRAIN).examples
    train, test = (
        (train, read_files([given.test], Use.VALIDATE).examples) if given.test else hold_out(train, HELD_OUT, 0)
    )
    passages, articles = {example.context for example in test}, {example.article for example in test} - {""}
    train = [example for example in train if example.context not in passages and example.article not in articles]
    rng.shuffle(train)
    tokens = np.zeros(len(train))
    for window in teacher.windower.cut(train):
        tokens[window.example] += window.tokens
    count = int(np.searchsorted(tokens.cumsum(), given.tokens))
    return train[:count], rng.sample(test, min(given.questions, len(test)))


class Study:
    def __init__(self, given: argparse.Namespace, training_flags: Sequence[str]) -> None:
        self.given, self.folder, self.teacher = given, given.output, given.teacher
        self.train_file, self.test_file = self.folder / "train.jsonl", self.folder / "test.jsonl"
        plan = {name: getattr(given, name) for name in ("teacher", "data", "test", "tokens", "questions")}
        if not (stored := self.folder / "plan.json").exists():
            write_json(stored, {"plan": plan, "flags": self._prepare()})
        if (found := read_stored_json(stored))["plan"] != plan:
            sys.exit(f"{self.folder} holds another study: {found['plan']}. Choose another folder.")
        self.flags = [*found["flags"], *training_flags]
        self.test = read_files([self.test_file], Use.VALIDATE).examples
        self.taught = [f"taught-{seed}" for seed in given.seeds]
        self.models = {
            "teacher": self.teacher,
            "teacher-int8": self.folder / "teacher-int8",
            "labels": self.folder / "labels/model",
            **{name: self.folder / name / "model" for name in self.taught},
            "int8": self.folder / "int8",
        }

    def _prepare(self) -> list[str]:
        """Writes the two sets. Returns the flags with which a student has its teacher's head, windows and decoding."""
        teacher = Reader.from_pretrained(self.teacher)
        for path, examples in zip(
            (self.train_file, self.test_file), choose_questions(self.given, teacher), strict=True
        ):
            write_examples(path, examples)
        spec = teacher.spec
        settings = {
            "keep_layers": read_config(model_folder(self.teacher))["num_hidden_layers"] // 2,
            "head": spec.head.head,
            "max_seq_length": spec.windows.max_seq_length,
            "doc_stride": spec.windows.doc_stride,
            "scoring": spec.answers.scoring,
            "max_answer_length": spec.answers.max_answer_length,
        }
        return [f"--{name}={value}" for name, value in settings.items()]

    def train(self, name: str, seed: int, *teaching: object) -> None:
        usual = {"batch_size": 8, "learning_rate": 7e-5, "save_minutes": 10}
        named = {flag.lstrip("-").partition("=")[0] for flag in self.flags}
        mrc_ds(
            *("train", "--model_name_or_path", self.teacher, "--train_file", self.train_file, *teaching),
            *("--num_train_epochs", 1, "--answer_windows_only", "--seed", seed, "--output_dir", self.folder / name),
            *(f"--{key}={value}" for key, value in usual.items() if key not in named),
            *self.flags,
        )

    def answers(self, name: str) -> Path:
        return self.folder / "answers" / name

    def score(self, name: str) -> None:
        """A teacher that may abstain would lose points that its student cannot, where every question has an answer."""
        always = [] if has_unanswerable(self.test) else ["--null_score_diff_threshold", NEVER]
        if not ResultFolder(self.answers(name)).metrics.exists():
            words = "--per_device_eval_batch_size", 8, *always, "--output_dir", self.answers(name)
            mrc_ds("predict", self.models[name], self.test_file, *words)

    def run(self) -> None:
        """The taught student comes first, so that a study which is cut short has the row that matters most."""
        seeds = self.given.seeds
        self.train(self.taught[0], seeds[0], "--teacher", self.teacher)
        self.score(self.taught[0])
        self.score("teacher")
        self.train("labels", seeds[0])
        self.score("labels")
        for name, source in (("int8", self.taught[0]), ("teacher-int8", "teacher")):
            if not (self.models[name] / "config.json").exists():
                mrc_ds("export", self.models[source], "--format", "onnx", "--int8", "--output_dir", self.models[name])
        self.score("int8")
        for name, seed in list(zip(self.taught, seeds, strict=True))[1:]:
            self.train(name, seed, "--teacher", self.teacher)
            self.score(name)
        if len(seeds) > 1:
            mrc_ds("combine", *map(self.answers, self.taught), "--output_dir", self.answers("combined"))

    def time(self) -> None:
        """From text to answer. The models take turns, so that whatever else runs slows them alike."""
        names = ["teacher", "teacher-int8", "labels", self.taught[0], "int8"]
        readers = {name: Reader.from_pretrained(self.models[name]) for name in names}
        asked = [replace(example, references=None) for example in self.test[: self.given.timed_questions]]
        seconds = dict.fromkeys(names, 0.0)
        for reader in readers.values():
            reader.ranked(asked[:1], None)
        for first in range(0, len(asked), QUESTIONS_IN_A_TURN):
            for name, reader in readers.items():
                start = time.perf_counter()
                reader.ranked(asked[first : first + QUESTIONS_IN_A_TURN], None)
                seconds[name] += time.perf_counter() - start
        write_json(self.folder / "speed.json", {name: len(asked) / own for name, own in seconds.items()})

    def gain(self, before: Sequence[str], after: str) -> str:
        sides = [str(self.answers(name)) for name in before], [str(self.answers(after))]
        found = compare(self.test, *sides, MetricSettings(), resamples=10000, seed=0)
        low, high = found["interval_95"]["f1"]
        return f"{found['difference']['f1']:+.1f} F1 ({low:+.1f} to {high:+.1f})"

    def report(self) -> str:
        speeds = read_stored_json(timed) if (timed := self.folder / "speed.json").exists() else {}
        taught, rows = self.taught[0], list[list[Any]]()
        titles = {"teacher": "the teacher", "labels": "from labels alone", taught: "taught", "int8": "taught, in int8"}
        scores = {name: ResultFolder(self.answers(name)).read_metrics() for name in titles}
        for name, title in titles.items():
            share = 100 * scores[name]["f1"] / max(scores["teacher"]["f1"], 1e-9)
            speed = f"{speeds[name]:.2f}" if name in speeds else "not measured"
            rows.append(
                [title, f"{scores[name]['exact_match']:.1f} / {scores[name]['f1']:.1f}", f"{share:.1f} %", speed]
            )
        trained_on = len(self.train_file.read_bytes().splitlines())
        lines = [
            f"{self.teacher}: students trained on {trained_on} questions, and all scored on {len(self.test)} others.\n",
            table(["model", "EM / F1", "of the teacher's F1", "answers a second"], rows) + "\n",
            f"- Teaching gives {self.gain(['labels'], taught)}.",
            f"- int8 gives {self.gain([taught], 'int8')}.",
        ]
        if len(self.taught) > 1:
            lines.append(
                f"- Combining {len(self.taught)} seeds gives {self.gain(self.taught, 'combined')} over their mean."
            )
        if taught in speeds:
            fp32, int8 = speeds[taught] / speeds["teacher"], speeds["int8"] / speeds["teacher-int8"]
            lines.append(
                f"- The student is {fp32:.2f} × as fast as the teacher in fp32, and {int8:.2f} × with both in int8."
            )
        return "\n".join(lines) + "\n"


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("teacher")
    parser.add_argument("data", help="labelled questions to train on")
    parser.add_argument("output", type=Path)
    parser.add_argument("--test", help="labelled questions to score; by default, a quarter of the data's articles")
    # At 500 tokens a second for the teacher and 330 for a student, the taught run then takes an hour and a half.
    parser.add_argument("--tokens", type=int, default=1_100_000, help="in the training questions' windows")
    parser.add_argument("--questions", type=int, default=1000, help="to score")
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=[1])
    parser.add_argument("--speed", action="store_true", help="only time the models that are there")
    parser.add_argument("--timed_questions", type=int, default=32)
    given, training_flags = parser.parse_known_args(words)
    study = Study(given, training_flags)
    study.time() if given.speed else study.run()
    write_text(given.output / "table.md", report := study.report())
    print(report)


if __name__ == "__main__":
    main()
