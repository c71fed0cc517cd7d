"""What every request passes before it reaches a route."""

import base64
import hashlib
import hmac
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom.server.errors import error_response


def offered_keys(headers: Headers) -> list[bytes]:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    offered = [headers.get("x-api-key", "").encode("latin-1")]
    if scheme.lower() == "bearer":
        offered.append(credentials.strip().encode("latin-1"))
    elif scheme.lower() == "basic":  # from a browser: the key is the password
        with suppress(ValueError):
            offered.append(base64.b64decode(credentials).partition(b":")[2])
    return offered


class Guard:
    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        self._keys = {hashlib.sha256(key.encode()).digest(): key for key in api_keys}

    def identify(self, headers: Headers) -> str | None:
        """The caller's key. With none to check, everybody is one caller."""
        digests = [hashlib.sha256(offered).digest() for offered in offered_keys(headers)]
        found = [
            key for digest in digests for own, key in self._keys.items() if hmac.compare_digest(own, digest)
        ]
        return next(iter(found), None) if self._keys else ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        headers = MutableHeaders(scope=scope)
        if (key := self.identify(headers)) is None:
            message = "The API key is missing or wrong. Send one that the server was given with --api-key."
            refusal = error_response(scope["path"], 401, message, code="invalid_api_key")
            refusal.headers["www-authenticate"] = 'Basic realm="tokenloom: the password is your API key"'
            return await refusal(scope, receive, send)
        headers["content-type"] = "application/json"  # `curl -d` labels its body as a form
        return await self._app({**scope, "api_key": key}, receive, send)


async def api_key(request: Request) -> str:
    return request.scope["api_key"]


Key = Annotated[str, Depends(api_key)]
