"""Every command against the rule: spare what mrc-ds did not write, and always the inputs."""

import inspect
import shutil
from pathlib import Path

import pytest

import mrc_ds.cli.commands  # noqa: F401
from mrc_ds.cli.registry import COMMANDS
from tests.support.files import SAMPLE, as_flags, quick_settings, read_json, read_lines, write_lines

MINE = '{"mine": "A day of work."}\n'
DEV, ENGLISH = SAMPLE / "dev.zh.json", SAMPLE / "dev.en.json"
RESULTS = ["logits.safetensors", "questions.jsonl", "nbest.jsonl", "predictions.json", "metrics.json", "skipped.jsonl"]
RUN = [*RESULTS, "run.yaml", "status.json", "log.jsonl", "evaluations.jsonl", "speedups.json"]
RUN += ["model/config.json", "checkpoints/notes.txt"]
TRAINING = ["--model_name_or_path=tiny", "--max_steps=1", "--max_eval_samples=2"]
SERVICE = ["--source=zh", "--target=en", "--import_texts=texts.en.txt"]

# The words of each command that writes, and all that it may replace or delete in `out`.
WRITERS = {
    "train": (["train", *as_flags(quick_settings("tiny", "out", max_steps=1))], RUN),
    "chain": (["chain", "demo_chain", *TRAINING, "--output_dir=out"], ["chain.json", "chinese/model/config.json"]),
    "reproduce": (
        ["reproduce", "demo_chain", "--seeds=1", *TRAINING, "--output_dir=out"],
        ["demo_chain/seed-1/chain.json", "demo_chain/seed-1/chinese/run.yaml"],
    ),
    "predict": (["predict", "run/model", DEV, "--output_dir=out"], RESULTS),
    "predict, named": (["predict", "run/model", f"a={DEV}", "--output_dir=out"], [f"eval/a/{n}" for n in RESULTS]),
    "predict, pooled": (["predict", "run/model", DEV, "--several_passages", "--output_dir=out"], RESULTS),
    "convert": (["convert", DEV, "--output=out/a.csv"], ["a.csv", "a.csv.skipped.jsonl"]),
    "translate, export": (["translate", DEV, "--export_texts=out/a.txt"], ["a.txt"]),
    "translate": (["translate", DEV, *SERVICE, "--output=out/a.json"], ["a.json"]),
    "translate, labelled": (
        [
            "translate",
            DEV,
            *SERVICE,
            "--carry_answers",
            "--align_model=tiny",
            "--min_confidence=0",
            "--output=out/a.json",
        ],
        ["a.json", "a.json.unlabelled.json"],
    ),
    "align": (["align", ENGLISH, DEV, "--model=tiny", "--min_confidence=0", "--output=out/a.json"], ["a.json"]),
    "report": (["report", "run", "--output=out/a.html"], ["a.html"]),
    "prove": (
        ["prove", "--only=pooling", "--minutes=0", "--output_dir=out"],
        ["proof.json", "report.md", "logs/pooling.log", ".scratch/a"],
    ),
}
NEED_AN_EMPTY_FOLDER = {
    "export": ["export", "run/model", "--output_dir=out"],
    "export, onnx": ["export", "run/model", "--format=onnx", "--output_dir=out"],
    "tune": ["tune", "run", "--output_dir=out"],
}
KEEP_WHAT_IS_THERE = {
    "init": (["init", "out"], ["slurm/job.sh", "recipes/xlrc_chain.yaml"]),
    "download": (
        ["download", "cmrc2018", "--output_dir=out"],
        [f"cmrc2018/cmrc2018_{n}.json" for n in ("train", "dev", "trial")],
    ),
    "cache": (["cache", "--prune=0", "--cache_dir=out"], ["a.lock", f"{'a' * 32}/a", f"windows/{'a' * 32}/a"]),
}
WRITE_NOTHING = {"ask", "serve", "inspect", "evaluate", "compare", "status", "doctor", "dashboard"}


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def plant(names):
    for name in names:
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text(MINE)


@pytest.fixture
def home(tmp_path, monkeypatch, tiny, trained, cli):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, "tiny")
    shutil.copytree(trained(head="span"), "run")
    cli("translate", ENGLISH, "--export_texts=texts.en.txt")


def test_no_command_is_left_out():
    covered = {name.split(",")[0] for name in (*WRITERS, *NEED_AN_EMPTY_FOLDER, *KEEP_WHAT_IS_THERE)}
    assert set(COMMANDS) == covered | WRITE_NOTHING | {"demo"}  # which starts `train`
    assert not [name for name in WRITE_NOTHING if "output" in str(inspect.signature(COMMANDS[name]))]


@pytest.mark.parametrize("name", WRITERS)
def test_a_users_file_is_replaced_only_with_overwrite(name, home, cli):
    words, outputs = WRITERS[name]
    for output in outputs:
        shutil.rmtree("out", ignore_errors=True)
        plant([output])
        before = contents()
        assert "mrc-ds did not write it" in cli(*words, status=2), output
        assert contents() == before
    plant([*outputs, "bystander.json"])
    cli(*words, "--overwrite")
    assert contents("out").get(Path("out", outputs[0])) != MINE.encode()
    cli(*words)  # over its own output
    assert Path("out/bystander.json").read_text() == MINE


@pytest.mark.parametrize("name", NEED_AN_EMPTY_FOLDER)
def test_a_new_model_goes_only_into_an_empty_folder(name, home, cli):
    plant(["notes.txt"])
    before = contents()
    assert "out is not empty" in cli(*NEED_AN_EMPTY_FOLDER[name], status=2)
    assert contents() == before


@pytest.mark.parametrize("name", KEEP_WHAT_IS_THERE)
def test_files_that_are_there_are_kept(name, home, cli):
    words, outputs = KEEP_WHAT_IS_THERE[name]
    plant(outputs)
    cli(*words)
    assert [Path("out", output).read_text() for output in outputs] == [MINE] * len(outputs)


def test_an_input_is_never_replaced(home, cli):
    cli("predict", "run/model", DEV, "--output_dir=out")
    questions = "out/questions.jsonl"
    Path("link.jsonl").symlink_to(questions)
    shutil.copytree("tiny", "u/model")
    Path("u/run.yaml").write_text("model_name_or_path: u/model\n")
    before = contents()
    for words in (
        ["predict", "run/model", questions, "--output_dir=out", "--max_eval_samples=5"],
        ["predict", "run/model", "link.jsonl", "--output_dir=out", "--several_passages"],
        ["train", *as_flags(quick_settings("tiny", "out", train_file=questions))],
        ["train", "--config=u/run.yaml", f"--train_file={DEV}", "--output_dir=u"],
        ["convert", questions, "--output=link.jsonl"],
        ["translate", questions, f"--export_texts={questions}"],
        ["translate", DEV, *SERVICE, "--output=texts.en.txt"],
        ["align", ENGLISH, questions, "--model=tiny", f"--output={questions}"],
        ["align", ENGLISH, DEV, "--model=tiny", "--output=tiny/config.json"],
        ["report", "run", "--output=run/metrics.json"],
    ):
        assert "which would be lost. Write somewhere else." in cli(*words, "--overwrite", status=2), words
    assert contents() == before


def test_predict_reads_a_table_by_its_own_names(home, cli):
    write_lines(Path("own.jsonl"), [{"q": "桥有多长？", "review": "这座桥全长120米。"}])
    cli("predict", "run/model", "own.jsonl", "--columns=question=q,context=review", "--output_dir=out")
    assert read_lines("out/questions.jsonl")[0]["context"] == "这座桥全长120米。"
    assert len(read_json("out/predictions.json")) == 1
