"""A teacher, a student of half its layers from labels alone, the same student taught, and that one in int8.

    python -m benchmarks.students TEACHER DATA OUTPUT [--test FILE] [--labels N] [--seeds 1,2,3] [FLAGS OF TRAIN…]
    python -m benchmarks.students TEACHER DATA OUTPUT … --speed

The first trains, exports and scores, and the same command resumes it. The second adds the answers a second, so run it
afterwards on a quiet machine. Both print the table, and write it to OUTPUT/table.md.

The two students see the same questions once, in the same order, so only the teacher sets them apart. With --labels,
only so many questions keep their labels: one student has those alone, for three epochs, and the taught one also has
the others. Each --variant is a further taught student, with other flags.

No article of the scored questions is trained on. Choose scored questions that the teacher was not trained on either.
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
from mrc_ds.modeling.builder import ModelFolder
from mrc_ds.runs.folder import ResultFolder
from mrc_ds.runs.tables import table
from mrc_ds.scoring.results import has_unanswerable
from mrc_ds.settings.groups import MetricSettings
from mrc_ds.system.files import read_stored_json, write_json, write_text
from mrc_ds.system.hub import model_folder

HELD_OUT = 0.25  # of the data, where no file of questions to score is given
EPOCHS_ON_FEW_LABELS = 3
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
        self.unlabelled_file = self.folder / "unlabelled.jsonl"
        plan = {name: getattr(given, name) for name in ("teacher", "data", "test", "tokens", "labels", "questions")}
        if not (stored := self.folder / "plan.json").exists():
            write_json(stored, {"plan": plan, "flags": self._prepare()})
        if (found := read_stored_json(stored))["plan"] != plan:
            sys.exit(f"{self.folder} holds another study: {found['plan']}. Choose another folder.")
        self.flags = [*found["flags"], *training_flags]
        self.test = read_files([self.test_file], Use.VALIDATE).examples
        self.taught = [f"taught-{seed}" for seed in given.seeds]
        self.variants = {name: shlex.split(flags) for name, _, flags in (own.partition("=") for own in given.variant)}
        self.models = {
            "teacher": self.teacher,
            "teacher-int8": self.folder / "teacher-int8",
            "labels": self.folder / "labels/model",
            **{name: self.folder / name / "model" for name in (*self.taught, *self.variants)},
            "int8": self.folder / "int8",
        }

    def _prepare(self) -> list[str]:
        """Writes the questions. Returns the flags with which a student has its teacher's head, windows and decoding."""
        teacher = Reader.from_pretrained(self.teacher)
        (train, test), labels = choose_questions(self.given, teacher), self.given.labels
        write_examples(self.test_file, test)
        write_examples(self.train_file, train[:labels])
        if labels and train[labels:]:
            write_examples(self.unlabelled_file, [replace(example, references=None) for example in train[labels:]])
        spec = teacher.spec
        settings = {
            "keep_layers": ModelFolder.open(model_folder(self.teacher)).config.num_hidden_layers // 2,
            "head": spec.head.head,
            "max_seq_length": spec.windows.max_seq_length,
            "doc_stride": spec.windows.doc_stride,
            "scoring": spec.answers.scoring,
            "max_answer_length": spec.answers.max_answer_length,
        }
        return [f"--{name}={value}" for name, value in settings.items()]

    def train(self, name: str, seed: int, *own_flags: object, epochs: int = 1) -> None:
        """And scores. A student of so few steps has no time to overfit, and dropout would only slow it down."""
        usual = {"num_train_epochs": epochs, "batch_size": 8, "learning_rate": 7e-5, "dropout": 0, "save_minutes": 10}
        flags = [*self.flags, *own_flags]
        named = {str(flag).lstrip("-").partition("=")[0] for flag in flags}
        mrc_ds(
            *("train", "--model_name_or_path", self.teacher, "--train_file", self.train_file),
            *("--answer_windows_only", "--seed", seed, "--output_dir", self.folder / name),
            *(f"--{key}={value}" for key, value in usual.items() if key not in named),
            *flags,
        )
        self.score(name)

    def teach(self, name: str, seed: int, *own_flags: object) -> None:
        further = ["--unlabelled_file", self.unlabelled_file] if self.unlabelled_file.exists() else []
        always = [] if has_unanswerable(self.test) else ["--can_abstain=false"]
        self.train(name, seed, "--teacher", self.teacher, *further, *always, *own_flags)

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
        self.teach(self.taught[0], seeds[0])
        self.score("teacher")
        for name, flags in self.variants.items():
            self.teach(name, seeds[0], *flags)
        if "labels" not in self.given.without:
            self.train("labels", seeds[0], epochs=EPOCHS_ON_FEW_LABELS if self.unlabelled_file.exists() else 1)
        if "int8" not in self.given.without:
            for name, source in (("int8", self.taught[0]), ("teacher-int8", "teacher")):
                if not ((folder := self.models[name]) / "config.json").exists():
                    mrc_ds("export", self.models[source], "--format", "onnx", "--int8", "--output_dir", folder)
            self.score("int8")
        for name, seed in list(zip(self.taught, seeds, strict=True))[1:]:
            self.teach(name, seed)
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
        titles = {name: title for name, title in titles.items() if name not in self.given.without}
        titles |= {name: f"taught, {shlex.join(flags)}" for name, flags in self.variants.items()}
        scores = {name: ResultFolder(self.answers(name)).read_metrics() for name in titles}
        for name, title in titles.items():
            share = 100 * scores[name]["f1"] / max(scores["teacher"]["f1"], 1e-9)
            speed = f"{speeds[name]:.2f}" if name in speeds else "not measured"
            rows.append(
                [title, f"{scores[name]['exact_match']:.1f} / {scores[name]['f1']:.1f}", f"{share:.1f} %", speed]
            )
        labelled, unlabelled = (
            len(path.read_bytes().splitlines()) if path.exists() else 0
            for path in (self.train_file, self.unlabelled_file)
        )
        changes = {"Teaching": ("labels", taught), "int8": (taught, "int8")}
        changes |= {name: (taught, name) for name in self.variants}
        lines = [
            f"{self.teacher}: {labelled} questions with labels, {unlabelled} without, and {len(self.test)} to score.\n",
            table(["model", "EM / F1", "of the teacher's F1", "answers a second"], rows) + "\n",
            *(
                f"- {change} gives {self.gain([before], after)}."
                for change, (before, after) in changes.items()
                if before in titles and after in titles
            ),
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
    # A core reads some 420 tokens a second as the teacher and trains on 260, so two of them teach for about an hour.
    parser.add_argument("--tokens", type=int, default=1_000_000, help="in the training questions' windows")
    parser.add_argument("--labels", type=int, help="how many of those questions keep their labels; by default, all")
    parser.add_argument("--questions", type=int, default=1000, help="to score")
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=[1])
    parser.add_argument("--variant", action="append", default=[], metavar="NAME=FLAGS")
    parser.add_argument("--without", action="append", default=[], choices=("labels", "int8"), help="leave out a row")
    parser.add_argument("--speed", action="store_true", help="only time the models that are there")
    parser.add_argument("--timed_questions", type=int, default=32)
    given, training_flags = parser.parse_known_args(words)
    study = Study(given, training_flags)
    study.time() if given.speed else study.run()
    write_text(given.output / "table.md", report := study.report())
    print(report)


if __name__ == "__main__":
    main()
