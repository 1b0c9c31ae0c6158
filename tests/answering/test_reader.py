import hashlib
import json
import os
import random
import subprocess
import sys
from urllib.parse import urlparse

import pytest

from mrc_ds import Reader, UserError
from tests.support.files import SAMPLE, read_json, read_lines, write_lines
from tests.support.serving import serving
from tests.support.texts import PIECES

QUESTION, CONTEXT = "桥有多长？", "这座桥用花岗岩建成，全长120米。"


@pytest.fixture(scope="module")
def reader(trained):
    return Reader.from_pretrained(trained() / "model", batch_size=3)


def test_predict_and_the_reader_repeat_the_runs_answers(trained, reader, tmp_path, cli):
    printed = json.loads(cli("predict", trained() / "model", SAMPLE / "dev.zh.json", "--output_dir", tmp_path))
    assert printed == read_json(trained() / "metrics.json")
    rows = read_lines(tmp_path / "questions.jsonl")
    answers = reader.answer([row["question"] for row in rows], [row["context"] for row in rows])
    assert [answer.text for answer in answers] == list(read_json(trained() / "predictions.json").values())
    assert "is a run's folder" in cli(
        "predict", trained() / "model", SAMPLE / "dev.zh.json", "--output_dir", trained(), status=2
    )

    bare = write_lines(tmp_path / "bare.jsonl", [{"question": QUESTION, "context": CONTEXT}])
    cli("predict", trained() / "model", bare, "--output_dir", tmp_path, "--max_answer_length", 1, "--scoring", "raw")
    assert not (tmp_path / "metrics.json").exists()  # nor the one from before
    assert max(len(candidate["text"]) for candidate in read_lines(tmp_path / "nbest.jsonl")[0]["candidates"]) <= 3


def test_top_k_and_lists(reader):
    top = reader.answer(QUESTION, CONTEXT, top_k=30)
    assert top[0].text == reader.answer(QUESTION, CONTEXT).text
    assert len({(answer.start, answer.end) for answer in top}) == 30
    assert [answer.probability for answer in top] == sorted((answer.probability for answer in top), reverse=True)
    assert sum(answer.probability for answer in top) == pytest.approx(1)
    assert [len(found) for found in reader.answer([QUESTION, "什么？"], CONTEXT, top_k=2)] == [2, 2]
    assert reader.answer([], []) == []
    assert reader.answer(QUESTION, "").text == ""
    for question, context in (([QUESTION] * 2, [CONTEXT] * 3), (None, CONTEXT), (7, CONTEXT), ([7], CONTEXT)):
        with pytest.raises(UserError):
            reader.answer(question, context)


def test_an_answer_is_always_a_slice_of_its_passage(reader):
    rng = random.Random(0)
    contexts = ["".join(rng.choices(PIECES, k=rng.randint(1, 120))) + "。" for _ in range(100)]
    for context, answers in zip(contexts, reader.answer(QUESTION, contexts, top_k=5), strict=True):
        assert all(answer.text == context[answer.start : answer.end] == answer.text.strip() != "" for answer in answers)


@pytest.mark.full
@pytest.mark.parametrize("sentence", ["这座桥很长，", "这座桥没有标点"])
def test_a_passage_of_a_million_characters(trained, sentence):
    context = (sentence * 200_000)[: 10**6]
    answer = Reader.from_pretrained(trained() / "model", max_seq_length=256).answer(QUESTION, context)
    assert answer.text == context[answer.start : answer.end] != ""


def test_ask_takes_text_as_text(trained, reader, cli):
    for text in ("2018", "a, b", "北京#上海", "-5", "false", "none", "[1]", "--x y"):
        printed = json.loads(cli("ask", trained() / "model", "--question", text, "--context", text))
        assert printed == reader.answer(text, text).to_dict()


def test_it_loads_from_a_hub_by_name_where_deepspeed_cannot_be_imported(trained, reader, tmp_path):
    files = {path.name: path.read_bytes() for path in (trained() / "model").iterdir()}
    commit = "a" * 40

    def hub(path):
        path = urlparse(path).path
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return 200, json.dumps(listing).encode()
        if path.startswith("/api/models/team/reader"):
            return 200, json.dumps(
                {"id": "team/reader", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
        data = files.get(path.rpartition("/")[2])
        return (
            (404, b"")
            if data is None
            else (200, data, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": commit})
        )

    code = "import sys; sys.modules['deepspeed'] = None\nfrom mrc_ds import Reader\n"
    code += f"print(Reader.from_pretrained('team/reader').answer({QUESTION!r}, {CONTEXT!r}).text)"
    with serving(hub) as url:
        env = os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=False)
    assert done.stdout.strip() == reader.answer(QUESTION, CONTEXT).text, done.stderr
