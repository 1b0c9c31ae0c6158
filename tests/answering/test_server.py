"""The real server, with Hugging Face's client. test_page.py has its page."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError

from mrc_ds import Reader
from mrc_ds.answering import access
from mrc_ds.answering import listener as listening
from mrc_ds.answering.access import Access
from mrc_ds.answering.listener import Server
from mrc_ds.answering.pipelines import Pipeline
from mrc_ds.data.reading.files import Use, read_files
from mrc_ds.data.windows.tokens import TextTokenizer
from mrc_ds.system.errors import Failure, UserError
from tests.support.answering import PASSAGES, QUESTION, squad_reader
from tests.support.files import SAMPLE, read_json
from tests.support.lists import shopping, tagger_run
from tests.support.our_server import (
    ASKED,
    LONG,
    SHORT,
    TOKEN,
    Passes,
    call,
    reply_to,
    running,
    sent,
    served,
    wait_for,
    waiting,
)


@pytest.fixture(autouse=True)
def _client_may_send(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


def test_the_client_of_hugging_face_works_with_the_token_and_only_with_it():
    wanted = Pipeline(squad_reader())(QUESTION, PASSAGES[3], top_k=2)
    with served(squad_reader(), TOKEN) as url:
        client = InferenceClient(url, token=TOKEN)
        one = client.question_answering(question=QUESTION, context=PASSAGES[3])
        assert (one.answer, one.start, one.end) == ("120 metres", 22, 32)
        assert [dict(found) for found in client.question_answering(QUESTION, PASSAGES[3], top_k=2)] == wanted
        with pytest.raises(HfHubHTTPError, match="needs its token"):
            InferenceClient(url, token="another").question_answering(QUESTION, PASSAGES[3])
        assert call(url, "/answer", ASKED)[0] == 401
        found = call(url, "/answer", ASKED, Authorization=f"Bearer {TOKEN}")
        assert found == (200, {"answers": [a.to_dict() for a in squad_reader().answer_from(QUESTION, PASSAGES)]})


def test_a_model_of_ours_answers_as_in_predict_unless_the_request_sets_an_option(trained, cli, tmp_path):
    model, data = trained() / "model", SAMPLE / "dev.zh.json"
    cli("predict", model, data, "--output_dir", tmp_path)
    wanted = read_json(tmp_path / "predictions.json")
    with served(Reader.from_pretrained(model)) as url:

        def answers(**options):
            client, examples = InferenceClient(url), read_files([data], Use.SCORE).examples
            return {e.id: client.question_answering(e.question, e.context, **options).answer for e in examples}

        assert answers() == wanted
        cli("predict", model, data, "--output_dir", tmp_path, "--max_answer_length", 1)
        assert answers(max_answer_len=1) == read_json(tmp_path / "predictions.json") != wanted


def test_a_checkpoint_that_was_trained_to_abstain_does(doubter, tmp_path):
    carded = shutil.copytree(doubter, tmp_path / "carded")
    (carded / "README.md").write_text("---\ndatasets:\n- squad_v2\n---\n")
    for model, answers in ((carded, False), (doubter, True)):
        with served(Reader.from_pretrained(model)) as url:
            ask = partial(InferenceClient(url).question_answering, QUESTION, PASSAGES[2])
            assert bool(ask().answer) is answers
            assert bool(call(url, "/answer", ASKED | {"passages": [PASSAGES[2]]})[1]["answers"]) is answers
            assert ask(handle_impossible_answer=False).answer


def test_bad_requests_are_refused_with_their_cause(trained, cli):
    pair = {"question": QUESTION, "context": "banana"}
    with served(Reader.from_pretrained(trained() / "model")) as url:
        for path, body, status, cause in (
            ("/answer", ASKED | {"passages": ["a" * 5000]}, 413, "5,000 bytes"),
            ("/answer", iter([b" " * 3000] * 2), 413, "5,000 bytes"),  # in chunks, with no length
            ("/answer", ASKED | {"passages": ["a"] * 5}, 422, "limit of 4"),
            ("/answer", ASKED | {"passages": [1]}, 422, "passages.0"),
            ("/answer", ASKED | {"topk": 1}, 422, "topk"),
            ("/answer", b"{", 422, "Invalid JSON"),
            ("/", {"inputs": pair | {"context": ""}}, 422, "empty"),
            ("/", {"inputs": pair, "parameters": {"top_k": 101}}, 422, "at most 100"),
            ("/", {"inputs": pair, "parameters": {"max_seq_len": 513}}, 422, "at most 512"),
            ("/", {"inputs": pair, "parameters": {"doc_stride": "far"}}, 422, "whole number"),
        ):
            found, reply = call(url, path, body)
            assert (found, cause in reply["error"]) == (status, True), reply
        assert call(url, "/answer", ASKED)[0] == 200
        assert "Choose another" in cli("serve", trained() / "model", "--port", url.rpartition(":")[2], status=2)


def test_waiting_requests_share_a_call_and_a_full_queue_refuses(trained):
    reader, calls, go = Reader.from_pretrained(trained() / "model"), [], threading.Event()
    respond = reader.respond

    def held(questions, passages, top_k):
        calls.append(len(questions))
        go.wait(60)
        if any(own[0].text == "fault" for own in passages):
            raise Failure("a fault")
        return respond(questions, passages, top_k)

    reader.respond = held
    with served(reader) as url, ThreadPoolExecutor(5) as pool:
        for words, sizes in (("a b c d e", [1, 4]), ("a b fault d e", [1, 4, 1, 1, 1, 1])):
            go.clear()
            calls.clear()
            first, *rest = (ASKED | {"passages": [word]} for word in words.split())
            replies = [pool.submit(call, url, "/answer", first)]
            wait_for(lambda: calls)
            replies += [pool.submit(call, url, "/answer", body) for body in rest]
            wait_for(lambda: waiting(url) == 4)
            assert call(url, "/answer", ASKED)[0] == 503
            go.set()
            found = [reply.result() for reply in replies]
            assert [body["answers"][0]["text"] if status == 200 else "fault" for status, body in found] == words.split()
            assert calls == sizes


def test_other_names_and_other_sites_are_refused(trained):
    with served(Reader.from_pretrained(trained() / "model"), allowed_hosts=["QA.example.org"]) as url:
        port = url.rpartition(":")[2]
        for headers, status in (
            ({"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}, 200),
            ({"Host": f"[::1]:{port}"}, 200),
            ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # through ssh -L
            ({"Host": "qa.example.org", "Origin": "https://qa.example.org"}, 200),
            ({"Origin": "https://qa.example.org:8443"}, 200),  # through a proxy that rewrites Host
            ({"Host": f"other.example:{port}", "Origin": f"http://other.example:{port}"}, 400),
            ({"Origin": "http://other.example", "Content-Type": "text/plain"}, 403),
            ({"Origin": "http://127.0.0.1:1"}, 403),
            ({"Origin": "null"}, 403),
        ):
            task = {"inputs": {"question": QUESTION, "context": "桥"}}
            requests = ("/answer", SHORT), ("/", task), ("/health", None), ("/", None)
            assert [call(url, *request, **headers)[0] for request in requests] == [status] * 4, headers


def test_off_loopback_there_is_always_a_token(trained, cli, monkeypatch, caplog):
    monkeypatch.delenv("MRC_SERVE_TOKEN", raising=False)
    made = [Access.for_address(address, address) for address in ("0.0.0.0", "::", "192.0.2.1")]  # nothing is bound
    assert len({rules.token for rules in made}) == 3
    assert all(len(rules.token) >= 32 and rules.token in caplog.text for rules in made)
    assert [Access.for_address("localhost", address).token for address in ("127.0.1.1", "::1")] == [None, None]
    assert "*" not in Access.for_address("0.0.0.0", "0.0.0.0", ["qa.example.org"]).hosts
    with pytest.raises(UserError, match="no port"):
        Access.for_address("0.0.0.0", "0.0.0.0", ["https://qa.example.org"])

    statuses = []

    def run(server, sockets):
        with running(listening.uvicorn.Server(server.config), *sockets) as url:
            token = next(line for line in reversed(caplog.messages) if "token is" in line).split()[-1]
            for headers in ({}, {"Authorization": "Bearer é"}, {"Authorization": f"bearer {token}", "Host": "node7"}):
                statuses.append(call(url, "/answer", SHORT, **headers)[0])

    monkeypatch.setattr(access, "is_loopback", lambda _: False)  # It still listens on 127.0.0.1 alone.
    monkeypatch.setattr(Server, "run", run)
    cli("serve", trained() / "model", "--port", 0)
    assert statuses == [401, 401, 200]
    monkeypatch.setenv("MRC_SERVE_TOKEN", TOKEN)
    assert Access.for_address("0.0.0.0", "0.0.0.0").token == TOKEN


def test_too_many_windows_are_refused_before_a_long_text_is_tokenized_whole(trained, monkeypatch):
    lengths, tokenize = [], TextTokenizer.tokenize

    def watched(tokenizer, texts):
        texts = list(texts)
        lengths.extend(map(len, texts))
        return tokenize(tokenizer, texts)

    reader = Reader.from_pretrained(trained() / "model")
    (example,) = Pipeline(reader).examples(QUESTION, LONG["passages"][0], Pipeline(reader).defaults)
    most = reader.count_windows([example])
    monkeypatch.setattr(TextTokenizer, "tokenize", watched)
    with served(reader, max_body_bytes=1_000_000, max_windows=most) as url:
        pair = {"question": QUESTION, "context": LONG["passages"][0]}
        assert call(url, "/answer", LONG)[0] == call(url, "/", {"inputs": pair})[0] == 200
        for path, body in (
            ("/answer", LONG | {"passages": [*LONG["passages"], "桥"]}),
            ("/answer", LONG | {"passages": ["." * 990_000]}),
            ("/", {"inputs": pair | {"context": "." * 990_000}}),
            ("/", {"inputs": pair, "parameters": {"max_seq_len": 16}}),
        ):
            lengths.clear()
            status, reply = call(url, path, body)
            assert (status, f"limit of {most} windows" in reply["error"]) == (422, True)
            assert 0 < sum(lengths) <= 20_000


def test_a_short_request_passes_long_ones_and_none_is_changed_by_it(trained):
    passes = Passes(trained() / "model")
    with served(passes.reader) as url:
        first = sent(url, "/answer", LONG)
        wait_for(lambda: passes.begun == 1)
        second, short = sent(url, "/answer", LONG | {"top_k": 1}), sent(url, "/answer", SHORT)
        wait_for(lambda: waiting(url) == 2)
        passes.let(2)  # the pass that has begun, and one more
        replies = [reply_to(short)]
        passes.let(10_000)
        replies += [reply_to(first), reply_to(second)]
    for (status, reply), body in zip(replies, (SHORT, LONG, LONG | {"top_k": 1}), strict=True):
        assert (status, reply["answers"]) == (200, [found.to_dict() for found in passes.reader.answer_from(**body)])
    assert passes.begun > 40


def test_the_work_of_a_client_that_has_gone_is_dropped(trained, capsys):
    passes = Passes(trained() / "model")
    with served(passes.reader) as url:
        being_read = sent(url, "/answer", LONG)
        wait_for(lambda: passes.begun == 1)
        queued = sent(url, "/answer", LONG)
        wait_for(lambda: waiting(url) == 1)
        being_read.close()
        queued.close()
        sent(url, "/answer", b"{", **{"Content-Length": "100"}).close()
        wait_for(lambda: waiting(url) == 0)
        passes.let(10_000)
        assert call(url, "/answer", LONG)[0] == 200
    made = passes.begun
    passes.reader.answer_from(**LONG)
    assert made == 1 + (passes.begun - made)
    assert "Traceback" not in capsys.readouterr().err


def test_a_stopping_server_answers_for_as_long_as_it_takes(trained, monkeypatch):
    monkeypatch.setattr(listening, "_GRACE_SECONDS", 0.2)
    passes = Passes(trained() / "model")
    with served(passes.reader) as url:
        slow = sent(url, "/answer", SHORT)
        wait_for(lambda: passes.begun)
        threading.Timer(1, passes.let, [1]).start()
    assert reply_to(slow)[0] == 200


def test_the_command_listens_on_loopback_and_on_sigterm_waits_for_answers_but_not_for_uploads(trained):
    command = [sys.executable, "-m", "mrc_ds", "serve", trained() / "model", "--port", "0", "--max_windows", "1000"]
    env, long = os.environ | {"MRC_SERVE_TOKEN": TOKEN}, ASKED | {"passages": ["这座桥很长，" * 2500]}
    bearer = {"Authorization": f"Bearer {TOKEN}"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            assert call(url, "/answer", ASKED)[0] == 401
            names = [call(url, "/health", **headers)[1]["model"] for headers in ({}, bearer)]
            assert names == [None, f"{trained().name}/model"]
            with closing(sent(url, "/answer", b"{", **bearer, **{"Content-Length": "100"})):
                accepted = [sent(url, "/answer", long | {"top_k": top_k}, **bearer) for top_k in (1, 2)]
                wait_for(lambda: waiting(url) == 1)
                server.send_signal(signal.SIGTERM)
                assert [reply_to(connection)[0] for connection in accepted] == [200, 200]
                assert "Traceback" not in server.communicate(timeout=60)[1]
            assert server.returncode == -signal.SIGTERM
        finally:
            server.kill()


def test_a_model_that_tags_gives_the_parts_from_the_best_passage(tiny):
    reader, example = Reader.from_pretrained(tagger_run(tiny) / "model"), shopping(3, seed=1)[2]
    asked = {"question": example.question, "passages": ["", example.context]}
    parts = [replace(part, passage=1).to_dict() for part in reader.answer_all(example.question, example.context)]
    assert [part["text"] for part in parts] == [part.text for part in example.parts]
    with served(reader) as url:
        ranking = [answer.to_dict() for answer in reader.answer_from(**asked)]
        assert call(url, "/answer", asked) == (200, {"answers": ranking, "parts": parts})
    least = min(part["confidence"] for part in parts)  # which no single span reaches
    with served(Reader.from_pretrained(tagger_run(tiny) / "model", min_confidence=least)) as url:
        assert call(url, "/answer", asked) == (200, {"answers": [], "parts": parts})
