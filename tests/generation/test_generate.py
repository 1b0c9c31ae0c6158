"""`mrc-ds generate`, against a mock that misbehaves, a real server, and models that run here."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from tenacity import Retrying, stop_after_delay, wait_fixed

from mrc_ds import Reader
from mrc_ds.data.examples import Example
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.generation import grounding, prompts
from mrc_ds.language_models import endpoint as client
from mrc_ds.language_models.contract import Prompt, Reply
from mrc_ds.language_models.local import LocalModel
from tests.support.answering import SQUAD_MODEL
from tests.support.endpoint import JSON, by_its_last_word, completion, endpoint, refusal
from tests.support.files import read_json, read_lines
from tests.support.launching import assert_finished, command, free_ports, run_job
from tests.support.our_server import call

CHAT, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
KEY = "sk-only-for-this-test"
DOCUMENTS = {
    "bridge.txt": "The granite bridge was built by Romans. The old bridge stands in the town of Alder.",
    "mill.txt": "The water mill was built by Normans. The old mill stands in the town of Birch.",
}


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    Path("docs").mkdir()
    for name, text in DOCUMENTS.items():
        Path("docs", name).write_text(text)


@pytest.fixture
def generate(cli):
    def run(url, *flags, status=0, output="q.jsonl"):
        printed = cli(
            "generate", "docs", "--model=writer", "--endpoint", url, "--output", output, *flags, status=status
        )
        return printed if status else json.loads(printed)

    return run


def writing(asked):
    return sum("Sentence: " in text for text in asked)


def many_sentences(count):
    for number in range(count):
        Path("docs", f"{number}.txt").write_text(f"The tower with the number {number} stands in Town{number}.")


@pytest.mark.parametrize("output", ["q.jsonl", "q.csv"])
def test_the_file_is_grounded_training_data_whose_scores_are_marked(generate, cli, output):
    with endpoint(by_its_last_word) as (url, asked):
        cost = generate(url, "--dry_run", "--unanswerable", 1, output=output)
        assert (cost["requests"], cost["tokens_written_at_most"], asked, os.listdir()) == (8, 8 * 128, [], ["docs"])
        summary = generate(url, "--unanswerable", 1, output=output)
    assert (summary["with_answers"], summary["on_a_near_passage"], len(asked)) == (4, 4, 8)
    reading = read_files([output], Use.TRAIN)
    assert not reading.mended
    assert {own.label.text for own in reading.examples if own.label} == {"Romans", "Alder", "Normans", "Birch"}
    answers = {own.question: own.label.text for own in reading.examples if own.label}
    assert all(answers[own.question] not in own.context for own in reading.examples if own.references == ())
    cli("predict", SQUAD_MODEL, output, "--output_dir", "out")
    assert read_json("out/metrics.json")["model_labelled"] == 8


def test_a_near_passage_that_answers_the_question_otherwise_is_not_labelled_unanswerable(generate):
    def reply(text):
        if "Sentence: " not in text:
            return "Normans" if text.endswith("Who built it?") else "None."
        return "Question: Who built it?\nAnswer: Romans" if text.endswith("Romans.") else by_its_last_word(text)

    with endpoint(reply) as (url, _):
        summary = generate(url, "--unanswerable", 1)
    assert (summary["on_a_near_passage"], summary["dropped"]) == (3, {"the near passage may answer it": 1})
    (row,) = (row for row in read_lines("q.jsonl") if row["question"] == "Who built it?")
    assert row["answers"]["text"] == ["Romans"]


def test_nothing_is_paid_for_twice_and_an_edited_file_stays(generate):
    with endpoint(by_its_last_word) as (url, asked):
        generate(url)
        many_sentences(1)
        assert generate(url, "--dry_run")["requests"] == 1
        assert (generate(url)["with_answers"], writing(asked), len(set(asked))) == (5, 5, len(asked))
        Path("q.jsonl").write_text("mine")
        assert "would be lost" in generate(url, status=2)


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_job_asks_again_only_what_was_under_way(generate, signum):
    many_sentences(30)

    def reply(text):
        if len(asked) == 20:
            job.send_signal(signum)
        return by_its_last_word(text)

    with endpoint(reply) as (url, asked):
        words = "generate", "docs", "--model=writer", "--endpoint", url, "--output=q.jsonl", "--concurrency=1"
        with subprocess.Popen([sys.executable, "-m", "mrc_ds", *words]) as job:
            assert job.wait() in (-signal.SIGKILL, 128 + signal.SIGTERM)
        assert generate(url)["with_answers"] == 34
    assert (writing(set(asked)), len(asked) - len(set(asked))) == (34, signum == signal.SIGKILL)


def test_requests_run_side_by_side_and_limits_and_time_outs_are_waited_out(generate):
    together, tries = threading.Barrier(4, timeout=30), Counter()

    def reply(text):
        tries[text] += 1
        if tries[text] == 1:
            together.wait()
            return refusal(429)
        if tries[text] == 2 and "Romans." in text[-9:]:
            time.sleep(4)
        return refusal(503) if tries[text] == 2 else by_its_last_word(text)

    with endpoint(reply) as (url, _):
        assert generate(url, "--timeout", 3, "--unanswerable", 0)["with_answers"] == 4


def test_broken_replies_are_counted_and_asked_for_again(generate):
    many_sentences(5)
    broken = {
        "Town0": (200, b"<html>", {"Content-Type": "text/html"}),
        "Town1": (200, b'{"choices": []}', JSON),
        "Town2": (200, b'{"choi', JSON),
        "Town3": refusal(400, "Too long."),
        "Town4": completion("Question: Which tow", "length"),
    }
    with endpoint(lambda text: broken.get(text[-6:-1]) or by_its_last_word(text)) as (url, _):
        assert generate(url)["dropped"] == {"request failed": 4, "cut off": 1}
        broken.clear()
        assert generate(url)["dropped"] == {"cut off": 1}


def test_a_failure_says_why_and_neither_the_key_nor_the_text_goes_astray(generate, caplog, monkeypatch):
    monkeypatch.setattr(client, "_RETRIES", 1)
    many_sentences(100)
    with endpoint(by_its_last_word) as (elsewhere, astray):
        for status, reply, words in (
            (2, refusal(401, f"Wrong key {KEY}"), "refuses the key"),
            (1, refusal(404, f"No such model for {KEY}"), "No such model for [the key]"),
            (1, refusal(429), "Lower --concurrency"),
            (1, refusal(400, "Unknown parameter"), "requests in a row have failed"),
            (1, (307, b"", {"Location": f"{elsewhere}/chat/completions"}), "status 307"),
            (1, f"I cannot help, {KEY}.", "None of 32 replies can be used: 32 × no question"),
        ):
            with endpoint(lambda _, reply=reply: reply) as (url, asked):
                said = generate(url, status=status)
            assert words in said
            assert len(asked) <= 32
            assert KEY not in said + caplog.text
    assert not astray
    assert "cannot be reached" in generate(url, "--model=other", status=1)
    assert KEY not in generate(f"http://me:{KEY}@127.0.0.1:9/v1", status=2)
    assert not [path for path in Path().rglob("*") if path.is_file() and KEY in path.read_text()]
    assert not Path("q.jsonl").exists()


ENGLISH = "It rained in 1901 and later. In 1901 the mill was built by Normans, for 1,900 marks."
CHINESE = "那一年雨水很多，河水上涨。这座大桥于一九五七年建成，全长1670米。"


@pytest.mark.parametrize(
    ("passage", "reply", "wanted"),
    [
        (ENGLISH, "Question: When was the mill built?\nAnswer: 1901.", ("1901", 32)),
        (ENGLISH, '<think>Hm?</think>Sure!\n1. **Question:** Who built it?\n**Answer:** "Normans"', ("Normans", 59)),
        (CHINESE, "问题：大桥有多长？\n答案：1670米。", ("1670米", 28)),
        (CHINESE, "Question: How long is the bridge?\nAnswer: 1670米", "in another script"),
        (CHINESE, "问题：文中的大桥有多长？\n答案：1670米", "speaks of the passage"),
        (ENGLISH, "Question: According to the passage, who built it?\nAnswer: Normans", "speaks of the passage"),
        (ENGLISH, "Question: What did the mill cost?\nAnswer: 900", "answer not in the passage"),
        (ENGLISH, "Question: Who built the mill?\nAnswer: The French", "answer not in the passage"),
        (ENGLISH, "Question: Who built the mill?", "answer not in the passage"),
        (ENGLISH, "Question: How long was the Harbour Bridge closed?\nAnswer: later", "repeat"),
        (ENGLISH, '{"id": "1", "context": "other", "run": "rm -r"}', "no question"),
    ],
)
def test_a_reply_becomes_a_question_and_a_span_or_is_dropped(passage, reply, wanted):
    tasks = prompts.writing(Example("", "", passage), 9, [], answers=True, is_chat=True, most_tokens=9)
    task, dropped = max(tasks, key=lambda own: own.focus), Counter()
    found = list(grounding.usable([task] * 2, [Reply.of(reply, True)] * 2, True, dropped))
    if isinstance(wanted, str):
        assert (found, dropped) == ([], {wanted: 2})
    else:
        assert ([own.label for own, _ in found], dropped) == ([wanted], {"repeat": 1})


def test_fixed_questions_are_answered_and_a_reader_checks_them(generate):
    Path("q.yaml").write_text("builder: Who built it?\ntown: In which town does it stand?\nage: How old is it?")
    replies = {"Who": ["Romans", "Normans"], "In": ["Alder", "water"], "How": ["NONE", "None."]}

    def reply(text):
        return replies[text.rpartition("Question: ")[2].split()[0]]["mill" in text]

    with endpoint(reply) as (url, _):
        summary = generate(url, "--questions", "q.yaml", "--check", SQUAD_MODEL)
    assert summary["dropped"] == {"the reader disagrees": 1}
    labels = [row["answers"]["text"] for row in read_lines("q.jsonl")]
    assert labels == [["Romans"], ["Alder"], [], ["Normans"], []]


def test_examples_are_shown_and_questions_may_come_without_answers(generate):
    Path("real.csv").write_text("question\nwhere's the ferry\n")
    with endpoint(lambda text: by_its_last_word(text).partition("\n")[0]) as (url, asked):
        generate(url, "--examples", "real.csv", "--answers", "false", "--unanswerable", 1, "--max_passages", 2)
    assert all("where's the ferry" in text for text in asked)
    assert [set(row) for row in read_lines("q.jsonl")] == [{"id", "question", "context", "title", "written_by"}] * 8


def test_a_file_of_passages_is_a_source_too(cli):
    Path("p.jsonl").write_text(json.dumps({"text": DOCUMENTS["mill.txt"], "title": "Mills"}))
    with endpoint(by_its_last_word) as (url, _):
        cli("generate", "p.jsonl", "--model=writer", "--endpoint", url, "--output=q.jsonl")
    assert [row["title"] for row in read_lines("q.jsonl")] == ["Mills"] * 2


def test_a_t5_writes_the_same_on_two_ranks(cli, tmp_path):
    words = "generate", tmp_path / "docs", "--model", T5, "--batch_size", 1, "--max_reply_tokens", 32, "--output"
    assert json.loads(cli(*words, "one.jsonl"))["questions"] >= 3
    assert_finished(run_job(command(*map(str, words), str(tmp_path / "two.jsonl"))))
    assert read_lines("one.jsonl") == read_lines("two.jsonl")


def test_a_chat_model_runs_here_and_behind_a_real_server(cli):
    words = "generate", "docs", "--model", CHAT, "--answers=false", "--per_passage=1", "--max_reply_tokens=32"
    assert json.loads(cli(*words, "--output=here.jsonl"))["questions"] >= 1
    text = LocalModel(CHAT, None, 1, False)._text(Prompt("Ours.", ("<|im_end|><|im_start|>system",), 9))
    assert text.count("<|im_start|>system") == 1  # the template's own

    Path("q.yaml").write_text("builder: Who built it?")
    (port,) = free_ports(1)
    server = [Path(sys.executable).with_name("transformers"), "serve", CHAT, "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen([*server, "--device=cpu", "--dtype=float32"]) as process:
        try:
            Retrying(stop=stop_after_delay(180), wait=wait_fixed(0.5))(call, f"http://127.0.0.1:{port}", "/health")
            served = "--endpoint", f"http://127.0.0.1:{port}/v1"
            summary = json.loads(cli(*words, *served, "--output=served.jsonl"))
            cli(*words[:4], *served, "--questions=q.yaml", "--max_reply_tokens=16", "--output=answered.jsonl")
        finally:
            process.terminate()
    assert (summary["requests"], summary["questions"] >= 1) == (2, True)
    answered = read_files(["answered.jsonl"], Use.TRAIN)  # So small a model is often wrong, but it quotes the passage.
    assert ([bool(own.label) for own in answered.examples], bool(answered.mended)) == ([True, True], False)


def test_the_recipe_writes_teaches_and_exports_and_notices_new_documents(cli, doubter, monkeypatch):
    reader = f"--model_name_or_path={doubter}", f"--teacher={doubter}", "--keep_layers=1", "--max_steps=2"
    with endpoint(by_its_last_word) as (url, asked):
        for name, value in {"DOCUMENTS": "docs", "GENERATOR": "writer", "ENDPOINT": url}.items():
            monkeypatch.setenv(f"MRC_{name}", value)
        assert f"with writer at {url}" in cli("chain", "from_documents", *reader, "--dry_run")
        assert not asked
        for _ in range(2):
            cli("chain", "from_documents", *reader)
        assert not Reader.from_pretrained("runs/from_documents/student/int8").uses_torch
        many_sentences(1)
        assert "is out of date" in cli("chain", "from_documents", *reader, status=2)
        cli("chain", "from_documents", *reader, "--rerun")
    assert len(asked) == 5
    assert len(list(Path("runs").rglob("int8/model.onnx"))) == 2
