import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(reply, on_post=None):
    """A server on the loopback address. `reply(path)` gives the status, the body and any headers. Yields its URL.

    `on_post(path, body)` answers in the same way. Without it, a POST gets what a GET would.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(*reply(self.path))

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send(*(on_post(self.path, body) if on_post else reply(self.path)))

        def send(self, status, body, *headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(*headers)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
