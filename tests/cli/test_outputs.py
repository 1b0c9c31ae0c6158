"""Every command against the rule: spare the inputs and the user's files, and fail before the work or not at all."""

import gc
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest

import mrc_ds.cli.commands  # noqa: F401
from mrc_ds import Index
from mrc_ds.cli.registry import COMMANDS
from mrc_ds.runs.spec import ModelSpec
from mrc_ds.system.files import write_json
from mrc_ds.training.zero.engine import Engine
from tests.support.disks import largest_file
from tests.support.files import SAMPLE, as_flags, quick_settings, read_json, read_lines, write_lines

MINE = '{"mine": "A day of work."}\n'
DEV, ENGLISH = SAMPLE / "dev.zh.json", SAMPLE / "dev.en.json"
DOCS = SAMPLE / "documents"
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
    "combine": (["combine", "run", "run", "--output_dir=out"], RESULTS),
    "extract": (["extract", "run/model", DOCS, f"--questions={DOCS}/questions.yaml", "--output=out/a.csv"], ["a.csv"]),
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
    "generate": (
        ["generate", DOCS, "--model=google/flan-t5-small", "--max_passages=1", "--output=out/a.jsonl"],
        ["a.jsonl"],
    ),
    "report": (["report", "run", "--output=out/a.html"], ["a.html"]),
    "prove": (
        ["prove", "--only=pooling", "--minutes=0", "--output_dir=out"],
        ["proof.json", "report.md", "logs/pooling.log", ".scratch/a"],
    ),
}
NEED_AN_EMPTY_FOLDER = {
    "export": ["export", "run/model", "--output_dir=out"],
    "export, onnx": ["export", "run/model", "--format=onnx", "--output_dir=out"],
    "index": ["index", DEV, "--output_dir=out"],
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
WORDS = {name: words for name, (words, _) in WRITERS.items()} | NEED_AN_EMPTY_FOLDER
WORDS |= {f"convert, {kind}": ["convert", DEV, f"--output=out/a.{kind}"] for kind in ("xlsx", "parquet")}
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
    cli("translate", DEV, "--export_texts=texts.en.txt")  # so that the import knows this export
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


@pytest.mark.parametrize("name", WORDS)
def test_an_output_that_cannot_be_written_is_noticed_before_the_work(name, home, cli):
    """The work would stop at the missing weights, logits or lines, with another message."""
    for path in (*Path().rglob("*.safetensors"), Path("texts.en.txt")):
        path.write_text("")
    Path("file").touch()
    Path("out").symlink_to("file/out")
    before = contents()
    assert "file is not a folder" in cli(*WORDS[name], status=2)
    assert contents() == before


@pytest.mark.parametrize("name", [name for name in WORDS if name not in ("chain", "reproduce", "prove", "train")])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")  # which Python prints as a traceback
def test_a_full_disk_gives_one_message_and_leaves_no_half_of_a_file(name, home, cli):
    with largest_file(300):
        message = cli(*WORDS[name], status=1).splitlines()[-1]
        gc.collect()
    assert re.fullmatch(r"error: .*File too large: 'out.*Make room, and run the same command again\.", message)
    if name == "index":  # it stays as work that goes on, and cannot be asked until then
        assert "is not finished" in cli("ask", "run/model", "--index=out", "--question=桥", status=2)
        assert json.loads(cli(*WORDS[name]))["passages"] == len(Index("out")) > 0
        return
    assert [path for path in contents("out") if path.suffix != ".lock" and ".parts" not in str(path)] == []
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("name", ["train", "chain", "predict", "export", "tune", "prove"])
def test_the_output_may_be_the_working_directory(name, home, cli, monkeypatch):
    Path("out").mkdir()
    monkeypatch.chdir("out")
    cli(
        *(re.sub(r"(^|=)(?=(tiny|run|run/model)$)", r"\1../", re.sub("(^|=)out$", r"\1.", str(w))) for w in WORDS[name])
    )
    assert Path(WRITERS[name][1][0] if name in WRITERS else "config.json").is_file()


@pytest.mark.parametrize("name", [name for name in WORDS if name.startswith(("convert", "translate", "report"))])
def test_a_folder_is_not_taken_for_a_file(name, home, cli):
    assert ". is a folder" in cli(*(re.sub("=out/.*", "=.", str(w)) for w in WORDS[name]), "--overwrite", status=2)


@pytest.mark.parametrize("name", ["train", "predict", "convert", "translate", "translate, export", "align", "report"])
def test_a_file_is_written_through_its_link(name, home, cli):
    words, outputs = WRITERS[name]
    links = [Path("out", output) for output in dict.fromkeys(output.split("/")[0] for output in outputs)]
    Path("out").mkdir()
    Path("disk").mkdir()
    for link in links:
        link.symlink_to(f"../disk/{link.name}")
    for _ in range(2):
        cli(*words, *["--save_steps=1", "--keep_checkpoints"] * (name == "train"))
        assert [link for link in links if not link.is_symlink()] == []
        assert Path("disk", outputs[0]).stat().st_size


@pytest.mark.parametrize("name", ["export", "tune"])
def test_a_model_is_written_through_a_link_and_beside_what_appears(name, home, cli, monkeypatch):
    Path("disk").mkdir()
    Path("out").symlink_to("disk")
    write = ModelSpec.write
    monkeypatch.setattr(ModelSpec, "write", lambda *given: (plant(["notes.txt"]), write(*given))[1])
    cli(*WORDS[name])
    assert Path("out").is_symlink() and Path("disk/notes.txt").read_text() == MINE
    cli("ask", "disk", "--question=桥有多长？", "--context=桥长120米。")


@pytest.mark.parametrize("name", ["predict", "predict, pooled", "convert", "translate, export", "report", "prove"])
def test_an_edited_file_is_the_users_also_with_another_cache(name, home, cli, monkeypatch, tmp_path):
    bad = [{"question": "?", "context": "A bridge.", "answer": answer} for answer in ("bridge", "river")]
    words = WORDS[name]
    if name in ("predict", "convert"):  # so that there is a list of skipped records
        words = [write_lines(Path("bad.jsonl"), bad) if word == DEV else word for word in words]
        words += ["--on_bad_record=skip"]
    cli(*words)
    written = {path: data for path, data in contents("out").items() if not path.name.startswith(".")}
    for path, data in written.items():
        if path.name == "proof.json":  # which a proof reads and goes on from
            continue
        path.write_bytes(edited := data.replace(b"\n", b" \n", 1) if path.suffix != ".safetensors" else data + b" ")
        assert f"{path} would be lost" in cli(*words, status=2)
        assert path.read_bytes() == edited
        path.write_bytes(data)
    monkeypatch.setenv("MRC_CACHE", str(tmp_path / "another"))
    cli(*words)


def test_a_finished_run_keeps_its_edits_and_an_unfinished_one_stops_at_them(home, cli):
    cli(*WORDS["train"])
    status = read_json("out/status.json")
    for path in map(Path, ("out/predictions.json", "out/metrics.json")):
        written = path.read_text()
        path.write_text(written + "\n")
        cli(*WORDS["train"])
        write_json(Path("out/status.json"), status | {"state": "running"})  # as after a kill at the very end
        assert "edited since" in cli(*WORDS["train"], status=2)
        assert path.read_text() == written + "\n"
        path.write_text(written)
        write_json(Path("out/status.json"), status)


def test_what_is_put_in_the_models_place_during_training_is_kept(home, cli, monkeypatch):
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda *given: (plant(["model/notes.json"]), step(*given))[1])
    cli(*WORDS["train"])
    assert [path.read_text() for path in Path("out").rglob("notes.json")] == [MINE]
    assert Path("out/model/model.safetensors").exists()


def test_results_that_no_list_of_digests_vouches_for_are_the_users(home, cli):
    cli(*WORDS["predict"])
    Path("out/.digests.json").unlink()
    assert "out/predictions.json" in cli(*WORDS["predict"], status=2)
    cli(*WORDS["predict"], "--overwrite")
    cli(*WORDS["predict"])


def test_an_edited_model_card_outlives_a_run_that_is_finished_again(home, cli):
    cli(*WORDS["train"], "--keep_checkpoints")
    Path("out/model/README.md").write_text(MINE)
    write_json(Path("out/status.json"), read_json("out/status.json") | {"state": "running"})
    cli(*WORDS["train"], "--keep_checkpoints")
    assert MINE in [path.read_text() for path in Path("out").glob("model*/README.md")]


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
