"""What every request passes before it reaches a route: where it is from, whose it is, and how large."""

import asyncio
import base64
import hashlib
import hmac
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom import limits
from tokenloom.errors import OverloadError
from tokenloom.server.errors import error_response, name_answer

BODY_SECONDS = 60
GZIP_START = b"\x1f\x8b"
TOTALS = ("/metrics", "/v1/stats")  # these count over all callers
# Nobody can point one of these at this server by controlling a name in the DNS.
SAFE_HOST = re.compile(r"([\w.-]+\.)?localhost|[\d.]+|\[[\da-f:.]+\]|")


@dataclass(frozen=True, slots=True)
class Access:
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # of other sites' pages that may call; * is any
    hosts: Sequence[str] = ()  # names that the server may be called by; * is any
    max_queue: int = 1024
    most_open: int = sys.maxsize  # requests that the limit on open files has room for
    metrics_key: str = ""  # if there is one, it alone opens the routes in TOTALS


class RefusedError(Exception):
    """A status and a message."""


def offered_keys(headers: Headers) -> list[bytes]:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    offered = [headers.get("x-api-key", "").encode("latin-1")]
    if scheme.lower() == "bearer":
        offered.append(credentials.strip().encode("latin-1"))
    elif scheme.lower() == "basic":  # from a browser: the key is the password
        with suppress(ValueError):
            offered.append(base64.b64decode(credentials).partition(b":")[2])
    return offered


def matching(headers: Headers, keys: Sequence[str]) -> list[str]:
    """The time that this takes tells nothing of a key's letters or of its length."""
    offered = [hashlib.sha256(each).digest() for each in offered_keys(headers)]
    own = [(hashlib.sha256(key.encode()).digest(), key) for key in keys]
    return [key for digest in offered for wanted, key in own if hmac.compare_digest(wanted, digest)]


async def read_body(headers: Headers, receive: Receive) -> bytes:
    body, more, stated = bytearray(), True, int(headers.get("content-length", 0))
    while more and max(stated, len(body)) <= limits.BODY_BYTES:
        if (message := await receive())["type"] == "http.disconnect":
            raise RefusedError(400, "The connection closed before the body ended.")
        body += message.get("body", b"")
        more = message.get("more_body", False)
    if max(stated, len(body)) > limits.BODY_BYTES:
        raise RefusedError(413, f"The body is over the limit of {limits.BODY_BYTES >> 20} MiB. Send less.")
    encoding = "gzip" if body.startswith(GZIP_START) else headers.get("content-encoding", "identity")
    if encoding.lower() != "identity" and body.lstrip()[:1] not in (b"", b"{"):
        raise RefusedError(400, f"The body is compressed with {encoding[:40]}. Send it uncompressed.")
    if limits.too_deep(whole := bytes(body)):
        raise RefusedError(400, f"The body is nested more than {limits.JSON_DEPTH} deep. Flatten it.")
    return whole


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access, self._in_flight = app, access, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, work = MutableHeaders(scope=scope), scope["method"] == "POST"

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                name_answer(MutableHeaders(scope=message), scope, message["status"])
            await send(message)

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        self._in_flight += work
        try:
            self._check_source(headers)
            key = self._identify(scope["path"], headers)
            if work and self._in_flight > self._access.max_queue:
                raise RefusedError(429, str(OverloadError(self._access.max_queue)))
            if work and self._in_flight > self._access.most_open:
                raise RefusedError(
                    429,
                    f"The server has {self._access.most_open} requests open, which is all that its limit on "
                    "open files allows. Try again shortly, or raise that with `ulimit -n`.",
                )
            try:
                body = await asyncio.wait_for(read_body(headers, receive), BODY_SECONDS)
            except TimeoutError:
                raise RefusedError(408, f"The body took over {BODY_SECONDS} seconds to arrive.") from None
            unread: list[Message] = [{"type": "http.request", "body": body}]
            headers["content-type"] = "application/json"  # `curl -d` labels its body as a form
            await self._app({**scope, "api_key": key}, receive_again, send_named)
        except RefusedError as refusal:
            response = error_response(scope["path"], *refusal.args)
            if self._in_flight > self._access.most_open:
                response.headers["connection"] = "close"  # which frees its file for the next to be told
            await response(scope, receive, send_named)
        finally:
            self._in_flight -= work
        return None

    def _check_source(self, headers: Headers) -> None:
        """A page on another site can call us by our address, or by its own name once that points here."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = re.sub(r"\.?(:\d*)?$", "", host)
        if not (SAFE_HOST.fullmatch(name) or {name, "*"} & set(self._access.hosts)):
            raise RefusedError(
                403, f"The Host {name!r} is not allowed. Start the server with --allow-host for it."
            )
        if (
            origin is not None
            and origin.lower().partition("://")[2] != host
            and not {origin, "*"} & set(self._access.origins)
        ):
            raise RefusedError(
                403, f"The Origin {origin!r} is not allowed. Start the server with --allow-origin for it."
            )

    def _identify(self, path: str, headers: Headers) -> str:
        """The caller's key. With none to check, everybody is one caller."""
        found = matching(headers, self._access.api_keys)
        if path in TOTALS and self._access.metrics_key:
            if not matching(headers, [self._access.metrics_key]):
                raise RefusedError(
                    403 if found else 401, f"{path} needs the key that the server was given as --metrics-key."
                )
        elif path != "/health" and self._access.api_keys and not found:
            raise RefusedError(
                401, "The API key is missing or wrong. Send one that the server was given with --api-key."
            )
        return next(iter(found), "")


def guard(app: FastAPI, access: Access) -> FastAPI:
    app.add_middleware(Guard, access)
    if access.origins:
        exposed = ["retry-after", "x-request-id", "request-id"]
        app.add_middleware(CORSMiddleware, access.origins, ["*"], ["*"], expose_headers=exposed)
    return app
