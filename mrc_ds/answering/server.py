"""`mrc-ds serve`: a reader over HTTP, with a page to try it on."""

import ipaddress
import logging
import secrets
import socket
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mrc_ds.answering.batching import Batcher, QueueFull
from mrc_ds.answering.pipelines import Pipeline, alone_if_one
from mrc_ds.answering.reader import Reader
from mrc_ds.scoring.decoding import Answer
from mrc_ds.system.errors import Failure, UserError

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "MRC_SERVE_TOKEN"
MOST_ANSWERS = 100
LONGEST_QUESTION = 2000  # characters. It is read once for each passage
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)
M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_passages: int
    max_queue: int

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value < 1:
                raise UserError(f"--{name} must be at least 1, not {value}.")


class _Pair(BaseModel):
    question: str = Field(max_length=LONGEST_QUESTION)
    context: str


class _Task(BaseModel):
    """Hugging Face's question-answering task."""

    inputs: _Pair
    parameters: dict[str, Any] | None = None


class _Question(BaseModel):
    model_config = ConfigDict(extra="forbid")

    question: str = Field(min_length=1, max_length=LONGEST_QUESTION)
    passages: list[str] = Field(min_length=1, fail_fast=True)
    top_k: int = Field(3, ge=1, le=MOST_ANSWERS)


def make_app(reader: Reader, limits: Limits, token: str | None = None) -> FastAPI:
    app = FastAPI(title="mrc-ds", openapi_url=None)  # its own pages would load scripts from elsewhere
    batcher, pipeline = Batcher(limits.max_queue), Pipeline(reader)
    page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")

    async def body_of(request: Request, shape: type[M]) -> M:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if token and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), token.encode())
        ):
            raise HTTPException(401, "This server needs its token, as a bearer token.", {"WWW-Authenticate": "Bearer"})
        too_large = HTTPException(413, f"The body is over the limit of {limits.max_body_bytes:,} bytes. Split it.")
        if int(request.headers.get("content-length", 0)) > limits.max_body_bytes:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limits.max_body_bytes:
                raise too_large
        try:
            return shape.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{'.'.join(map(str, first['loc'])) or 'The body'}: {first['msg']}.") from None

    def across_passages(asked: list[_Question], top_k: int) -> list[list[Answer]]:
        found: list[list[Answer]] = reader.answer_from([a.question for a in asked], [a.passages for a in asked], top_k)
        return found

    @app.post("/")
    async def task(request: Request) -> JSONResponse:
        asked = await body_of(request, _Task)
        options = pipeline.defaults.changed(asked.parameters or {})
        if options.top_k > MOST_ANSWERS:
            raise UserError(f"top_k must be at most {MOST_ANSWERS}, not {options.top_k}.")
        (example,) = pipeline.examples(asked.inputs.question, asked.inputs.context, options)
        return JSONResponse(alone_if_one(await batcher.run(pipeline.answers, example, options)))

    @app.post("/answer")
    async def answer(request: Request) -> JSONResponse:
        asked = await body_of(request, _Question)
        if len(asked.passages) > limits.max_passages:
            raise UserError(f"{len(asked.passages)} passages are over the limit of {limits.max_passages}. Send fewer.")
        answers = await batcher.run(across_passages, asked, asked.top_k)
        return JSONResponse({"answers": [answer.to_dict() for answer in answers]})

    @app.get("/health")
    async def health() -> JSONResponse:
        state = {"status": "ok", "waiting": len(batcher.waiting), "needs_token": bool(token)}
        return JSONResponse(state | {"limits": asdict(limits)})

    @app.get("/")
    async def home() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    async def refusal(_: Request, error: Exception) -> JSONResponse:
        """With the key `error`, which Hugging Face's client shows."""
        if isinstance(error, HTTPException):
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)
        if isinstance(error, QueueFull):
            message = f"{limits.max_queue} requests are waiting already. Try again soon."
            return JSONResponse({"error": message}, 503, {"Retry-After": "1"})
        return JSONResponse({"error": str(error)}, 422 if isinstance(error, UserError) else 500)

    for kind in (HTTPException, QueueFull, Failure):
        app.add_exception_handler(kind, refusal)
    return app


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes a free one."""
    if not 0 <= port <= 65535:
        raise UserError(f"--port must be from 0 to 65535, not {port}.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else a reply's body waits 40 ms for an ACK
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def serve(reader: Reader, listener: socket.socket, limits: Limits, token: str | None) -> None:
    """Until SIGTERM or SIGINT, and then until the requests that it has accepted are answered."""
    if not token and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Anyone who can reach %s may use it. Set %s to need a token.", address_of(listener), TOKEN_VARIABLE)
    uvicorn.Server(uvicorn.Config(make_app(reader, limits, token), log_level="warning")).run([listener])
