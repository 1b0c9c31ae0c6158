"""`mrc-ds serve`: a reader over HTTP, with a page to try it on."""

import asyncio
from collections.abc import Coroutine
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

from mrc_ds.answering.access import Access
from mrc_ds.answering.reader import Reader
from mrc_ds.answering.service import MOST_ANSWERS, Limits, QueueFull, Service, TooManyWindows
from mrc_ds.search.index import Index
from mrc_ds.system.errors import Failure, UserError

LONGEST_QUESTION = 2000  # characters. It is read once for each passage
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)
M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")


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
    passages: Annotated[list[str | dict[str, Any]], Field(min_length=1, fail_fast=True)] | None = None
    top_k: int = Field(3, ge=1, le=MOST_ANSWERS)


def make_app(
    reader: Reader,
    limits: Limits,
    access: Access,
    model_name: str = "",
    index: Index | None = None,
    top_passages: int | None = None,
) -> FastAPI:
    # FastAPI's own documentation pages would load scripts from elsewhere.
    app = FastAPI(title="mrc-ds", openapi_url=None, dependencies=[Depends(access.check_origin)])
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=access.hosts, www_redirect=False)
    service = app.state.service = Service(reader, limits, index, top_passages)
    page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")

    @app.post("/", dependencies=[Depends(access.check_token)])
    async def task(request: Request) -> JSONResponse:
        asked = await _body_of(request, _Task, limits.max_body_bytes)
        work = service.task(asked.inputs.question, asked.inputs.context, asked.parameters or {})
        return JSONResponse(await _while_connected(request, work))

    @app.post("/answer", dependencies=[Depends(access.check_token)])
    async def answer(request: Request) -> JSONResponse:
        asked = await _body_of(request, _Question, limits.max_body_bytes)
        work = service.answer_from(asked.question, asked.passages, asked.top_k)
        return JSONResponse(await _while_connected(request, work))

    @app.get("/health")
    async def health(is_admitted: Annotated[bool, Depends(access.admits)]) -> JSONResponse:
        return JSONResponse(
            {
                "status": "ok",
                "waiting": service.batcher.waiting,
                "needs_token": bool(access.token),
                "model": model_name if is_admitted else None,  # a name may tell what its owner works on
                "abstains": reader.spec.may_give_no_answer,
                "calibrated": reader.spec.calibration is not None,
                **({"index": {"passages": len(index) if is_admitted else None}} if index is not None else {}),
                "limits": asdict(limits) | {"max_question_characters": LONGEST_QUESTION},
            }
        )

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
        if isinstance(error, ClientDisconnect):  # Nobody reads this, but without it the log would get a traceback.
            return JSONResponse({"error": "The client has gone."}, 400)
        if isinstance(error, TooManyWindows):  # The page has words of its own for this.
            return JSONResponse({"error": str(error), "limit": "max_windows"}, 422)
        return JSONResponse({"error": str(error)}, 422 if isinstance(error, UserError) else 500)

    for kind in (HTTPException, QueueFull, ClientDisconnect, Failure):
        app.add_exception_handler(kind, refusal)
    return app


async def _body_of(request: Request, shape: type[M], most_bytes: int) -> M:
    too_large = f"The body is over the limit of {most_bytes:,} bytes. Split it."
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise HTTPException(413, too_large)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            raise HTTPException(413, too_large)
    try:
        return shape.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, first['loc'])) or 'The body'}: {first['msg']}.") from None


async def _while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancels the work if the client goes. Once the body has been read, that is the only message still to come."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        gone.cancel()
