"""The server's socket, and its life until a signal ends it."""

import asyncio
import socket

import uvicorn
from fastapi import FastAPI

from mrc_ds.answering.access import in_url
from mrc_ds.system.errors import UserError

_GRACE_SECONDS = 2.0  # for uploads to end and replies to be read, once a stopping server has answered everything
_POLL_SECONDS = 0.1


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
    return f"http://{in_url(host)}:{port}"


class Server(uvicorn.Server):
    """Runs until SIGTERM or SIGINT, and then until the requests that have arrived whole are answered.

    uvicorn alone would either wait for ever for a client that has stalled, or cut long answers off at a fixed time.
    """

    def __init__(self, app: FastAPI) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning"))
        self._service = app.state.service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing, idle = asyncio.create_task(super().shutdown(sockets)), 0.0
        while not closing.done():
            await asyncio.wait([closing], timeout=_POLL_SECONDS)
            idle = 0.0 if self._service.unanswered else idle + _POLL_SECONDS
            if idle >= _GRACE_SECONDS:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await closing
