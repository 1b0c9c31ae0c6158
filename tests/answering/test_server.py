"""The real server, with Hugging Face's client and a real browser."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest
import uvicorn
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError

from mrc_ds import Reader
from mrc_ds.answering.pipelines import Pipeline
from mrc_ds.answering.server import Limits, address_of, listen, make_app
from mrc_ds.system.errors import Failure
from tests.support.answering import PASSAGES, QUESTION, squad_reader
from tests.support.browser import PHONE, browser, watched_page  # noqa: F401

TOKEN = "for-this-test"
ASKED = {"question": QUESTION, "passages": PASSAGES}


@pytest.fixture(autouse=True)
def _client_may_send(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


@contextmanager
def served(reader, token=None):
    with listen("127.0.0.1", 0) as listener:
        app = make_app(reader, Limits(max_body_bytes=5000, max_passages=4, max_queue=4), token)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        url = address_of(listener)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def call(url, path, body=None, **headers):
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        connection.request(
            "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body, headers
        )
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read())


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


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
    answer_from = reader.answer_from

    def held(questions, passages, top_k):
        calls.append(len(questions))
        go.wait(60)
        if ["fault"] in passages:
            raise Failure("a fault")
        return answer_from(questions, passages, top_k)

    reader.answer_from = held
    with served(reader) as url, ThreadPoolExecutor(5) as pool:
        for words, sizes in (("a b c d e", [1, 4]), ("a b fault d e", [1, 4, 1, 1, 1, 1])):
            go.clear()
            calls.clear()
            first, *rest = (ASKED | {"passages": [word]} for word in words.split())
            replies = [pool.submit(call, url, "/answer", first)]
            wait_for(lambda: calls)
            replies += [pool.submit(call, url, "/answer", body) for body in rest]
            wait_for(lambda: call(url, "/health")[1]["waiting"] == 4)
            assert call(url, "/answer", ASKED)[0] == 503
            go.set()
            found = [reply.result() for reply in replies]
            assert [body["answers"][0]["text"] if status == 200 else "fault" for status, body in found] == words.split()
            assert calls == sizes


def test_the_command_listens_on_loopback_and_finishes_its_requests_on_sigterm(trained):
    command = [sys.executable, "-m", "mrc_ds", "serve", trained() / "model", "--port", "0"]
    env, long = os.environ | {"MRC_SERVE_TOKEN": TOKEN}, ASKED | {"passages": ["这座桥很长，" * 2500]}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(3) as pool:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            assert call(url, "/answer", ASKED)[0] == 401
            bodies = [long | {"top_k": top_k} for top_k in (1, 2)]
            replies = [pool.submit(call, url, "/answer", body, Authorization=f"Bearer {TOKEN}") for body in bodies]
            wait_for(lambda: call(url, "/health")[1]["waiting"] == 1)
            server.send_signal(signal.SIGTERM)
            assert [reply.result()[0] for reply in replies] == [200, 200]
            assert server.wait(60) == -signal.SIGTERM
        finally:
            server.kill()


@pytest.mark.parametrize("options", [{}, PHONE], ids=["desktop", "phone"])
def test_the_page_marks_the_answers_and_text_stays_text(browser, options, tmp_path):  # noqa: F811
    passage = f'😀 <b>New</b> &amp; <img src="x" onerror="document.title = 1"> {"w" * 150} {PASSAGES[3]}'
    with served(squad_reader(), TOKEN) as url:
        page, faults = watched_page(browser, [url], **options)
        page.goto(url)
        page.get_by_label("Passages").fill(f"{PASSAGES[2]}\n \n{passage}\n\n")
        page.get_by_label("Question").fill(QUESTION)
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_role("button", name="Ask").click()
        best = squad_reader().answer_from(QUESTION, [PASSAGES[2], passage])[0]
        assert page.locator("mark[data-rank='1']").inner_text() == best.text == "120 metres"
        assert f"{round(100 * best.confidence)} % confidence, passage 2" in page.locator("li").first.inner_text()
        assert page.locator(".passage").last.text_content() == passage
        assert page.locator("b, img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        assert not faults
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        page.get_by_label("Passages").fill("a\n\n" * 5)
        page.get_by_role("button", name="Ask").click()
        page.get_by_text("over the limit of 4").wait_for()
        assert page.locator("li, mark").count() == 0
        page.close()
