"""The real server in a thread, and a client for it."""

import json
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection

from mrc_ds import Reader
from mrc_ds.answering.access import Access
from mrc_ds.answering.listener import Server, address_of, listen
from mrc_ds.answering.server import make_app
from mrc_ds.answering.service import Limits
from tests.support.answering import PASSAGES, QUESTION

TOKEN = "for-this-test"


ASKED = {"question": QUESTION, "passages": PASSAGES}


SHORT, LONG = ASKED | {"passages": ["桥"]}, ASKED | {"passages": ["这座桥很长，" * 200]}


@contextmanager
def running(server, listener):
    thread, url = threading.Thread(target=server.run, args=([listener],)), address_of(listener)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def served(reader, token=None, allowed_hosts=(), port=0, index=None, **limits):
    limits = Limits(**{"max_body_bytes": 5000, "max_passages": 4, "max_queue": 4, "max_windows": 256} | limits)
    rules = replace(Access.for_address("127.0.0.1", "127.0.0.1", allowed_hosts), token=token)
    server = Server(make_app(reader, limits, rules, "<b>bridges</b>", index))
    with listen("127.0.0.1", port) as listener, running(server, listener) as url:
        yield url


def sent(url, path, body=None, **headers):
    """The connection, with the request sent and the reply not yet read."""
    connection = HTTPConnection(url.removeprefix("http://"), timeout=60)
    body = json.dumps(body, ensure_ascii=False).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection


def reply_to(connection):
    with closing(connection):
        reply = connection.getresponse()
        text = reply.read().decode()
        return reply.status, json.loads(text) if reply.headers["Content-Type"] == "application/json" else text


def call(url, path, body=None, **headers):
    return reply_to(sent(url, path, body, **headers))


def waiting(url):
    return call(url, "/health")[1]["waiting"]


class Passes:
    """A reader that takes one window in a pass, and a pass only when it is let. `begun` counts them."""

    def __init__(self, folder):
        self.reader = Reader.from_pretrained(folder, batch_size=1)
        self.begun, self._permits = 0, threading.Semaphore(0)
        self.reader.model.register_forward_pre_hook(self._hold)

    def _hold(self, *_):
        self.begun += 1
        assert self._permits.acquire(timeout=60)

    def let(self, count):
        self._permits.release(count)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
