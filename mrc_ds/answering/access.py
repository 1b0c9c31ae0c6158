"""Who may use the server: the names that it answers to, the web pages that may call it, and its token."""

import logging
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from mrc_ds.system.errors import UserError
from mrc_ds.system.network import is_loopback

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "MRC_SERVE_TOKEN"
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_NAME = re.compile(r"[\w.-]+|\[[0-9a-f:.]+\]", re.ASCII)
_BEARER = HTTPBearer(auto_error=False)  # Its own refusal would not say what is missing.


@dataclass(frozen=True)
class Access:
    token: str | None = None
    hosts: tuple[str, ...] = _LOOPBACK_NAMES  # what a request's Host may name; "*" is anything
    public_names: tuple[str, ...] = ()  # under which a proxy shows the page, which is then its Origin

    @classmethod
    def for_address(cls, host: str, address: str, allowed_hosts: Sequence[str] = ()) -> "Access":
        """The rules for a server that was asked to listen on `host`, which gave it the IP address `address`.

        On loopback the danger is a web page whose own name has been pointed here, and the check of Host stops that.
        Elsewhere we cannot know the names that lead here, and any program can claim any name, so it takes a token.
        """
        named = tuple(name.lower() for name in allowed_hosts)
        for name in named:
            if not _NAME.fullmatch(name):
                raise UserError(f"--allowed_hosts takes names such as qa.example.org, with no port or *, not {name}.")
        token, is_local = os.environ.get(TOKEN_VARIABLE, "").strip() or None, is_loopback(address)
        if not token and not is_local:
            token = secrets.token_urlsafe(24)
            log.warning(
                "Other machines can reach this server, so requests need a bearer token. Set %s to choose it. "
                "Until it stops, the token is %s",
                *(TOKEN_VARIABLE, token),
            )
        own = (in_url(host).lower(), in_url(address))
        return cls(token, (*_LOOPBACK_NAMES, *own, *named) if is_local or named else ("*",), named)

    async def check_origin(self, request: Request) -> None:
        """A browser sends another site's form or plain POST without asking first, so CORS alone would not stop it."""
        if (origin := request.headers.get("origin")) is None:
            return
        site = origin.lower().partition("://")[2]
        if site != request.headers["host"].lower() and re.sub(r":\d+$", "", site) not in self.public_names:
            raise HTTPException(
                403, f"A page from {origin} may not use this server. If that is its proxy, name it in --allowed_hosts."
            )

    async def admits(self, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]) -> bool:
        if not self.token:
            return True
        return given is not None and secrets.compare_digest(given.credentials.encode("latin-1"), self.token.encode())

    async def check_token(self, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]) -> None:
        if not await self.admits(given):
            raise HTTPException(401, "This server needs its token, as a bearer token.", {"WWW-Authenticate": "Bearer"})


def in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
