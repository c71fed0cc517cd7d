"""What the protocols share: how a body is read, how an error is shaped, and server-sent events."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Annotated, Any, ClassVar, Protocol, TypeVar

from fastapi import Depends, Request, Response
from pydantic import BaseModel, Field, model_validator

from tokenloom.errors import RequestError
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.text.reply.events import Delta, Finish, prefix_cache_of, speculation_of, timings_of

T = TypeVar("T")
Json = dict[str, Any]
Many = Annotated[list[T], Field(fail_fast=True)]  # or a million wrong items would make a million errors
Texts = str | Many[int] | Many[str] | Many[Many[int]]
ZERO_ASKS = ("prompt_logprobs",)  # here 0 isn't empty: it asks for scores with no alternatives
ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Body(BaseModel):
    """Null means left out. An unknown field is ignored, unless it is known to change the reply."""

    # field: the values, beside empty ones, with which it changes nothing
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, harmless in cls.unsupported.items():
            value = body.get(name)
            asks = value or (name in ZERO_ASKS and value == 0 and value is not False)
            if asks and value not in harmless:
                raise RequestError(f"{name} is not supported. Leave it out.", name)
        return {name: value for name, value in body.items() if value is not None}


class Adapter(Protocol):
    """Writes one reply in one protocol."""

    id: str

    def whole(self, deltas: list[Delta]) -> Json: ...

    def streamed(self, delta: Delta) -> Iterable[str]: ...

    def ending(self) -> Iterable[str]: ...

    def failure(self, message: str) -> Iterable[str]:
        """Ends a stream that can't go on."""


class ReplyRequest(Protocol):
    """The body of a request for a reply, in any protocol."""

    def job_spec(self) -> JobSpec: ...

    def adapter(self, job: Job) -> Adapter: ...


async def api_key(request: Request) -> str:
    """The caller's key, which the server's guard has checked and left here."""
    return request.scope["api_key"]


Key = Annotated[str, Depends(api_key)]


PIECE_DEPTH, PIECE_ITEMS = 4, 1024  # down to the lists in a choice's `logprobs`

# In ASCII, since some clients split lines at U+2028, and half a surrogate pair has no UTF-8.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def large_json_response(value: Json) -> Response:
    """The encoder keeps the interpreter lock, so a reply that may be hundreds of megabytes goes in pieces."""
    return Response(b"".join(map(str.encode, json_pieces(value, PIECE_DEPTH))), media_type="application/json")


def json_pieces(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, dict) and value and depth:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(key)}:"
            yield from json_pieces(item, depth - 1)
        yield "}"
    elif isinstance(value, list) and value:
        step = 1 if depth and len(value) <= PIECE_ITEMS else PIECE_ITEMS
        for start in range(0, len(value), step):
            yield "," if start else "["
            if step == 1:
                yield from json_pieces(value[start], depth - 1)
            else:
                yield to_json(value[start : start + step])[1:-1]
        yield "]"
    else:
        yield to_json(value)


def sse(value: Json) -> str:
    return f"data: {to_json(value)}\n\n"


def extras(finishes: list[Finish]) -> Json:
    """What a reply carries beside the standard fields."""
    return {
        "timings": asdict(timings_of(finishes)),
        "prefix_cache": asdict(prefix_cache_of(finishes)),
        "speculation": asdict(speculation_of(finishes)),
    }


def error_body(status: int, message: str, field: str | None = None, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def anthropic_error_body(
    status: int, message: str, field: str | None = None, code: str | None = None
) -> Json:
    """Anthropic's clients look for their own words and codes."""
    kind = ANTHROPIC_ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
    error: Json = {
        "type": kind,
        "message": "prompt is too long. " * (code == "context_length_exceeded") + message,
    }
    if field == "thread":
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}
