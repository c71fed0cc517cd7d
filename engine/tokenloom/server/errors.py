"""Gives every failure the shape that clients expect, in place of FastAPI's own."""

import secrets
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import Scope

from tokenloom.errors import GenerationError, OverloadError, RequestError
from tokenloom.protocols.wire import anthropic_error_body, error_body, json_response
from tokenloom.server.request_log import log_answer

CODES = {401: "invalid_api_key", 429: "queue_full"}
HEADERS = {
    401: {"www-authenticate": 'Basic realm="tokenloom: the password is your API key"'},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def error_response(
    path: str, status: int, message: str, field: str | None = None, code: str | None = None
) -> Response:
    shape = anthropic_error_body if path.startswith("/v1/messages") else error_body
    response = json_response(shape(status, message, field, code or CODES.get(status)), status)
    response.headers.update(HEADERS.get(status, {}))
    return response


def name_answer(headers: MutableHeaders, scope: Scope, status: int) -> None:
    """Gives an answer the id by which the log knows it, under OpenAI's header and under Anthropic's."""
    if "x-request-id" not in headers:  # a reply from the engine brings its own, and is logged when it ends
        headers["x-request-id"] = f"req_{secrets.token_hex(12)}"
        log_answer(headers["x-request-id"], scope["method"], scope["path"], status)
    headers["request-id"] = headers["x-request-id"]


def explain(problems: Sequence[Any]) -> RequestError:
    """Pydantic's first wrong field, as a sentence. In a union, the branch that got furthest speaks."""
    first = [each for each in problems if each["loc"][:2] == problems[0]["loc"][:2]]
    problem = max(first, key=lambda each: len(each["loc"]))
    context, path = problem.get("ctx", {}), problem["loc"][1:]
    if isinstance(context.get("error"), RequestError):
        return context["error"]
    if problem["type"] == "json_invalid":
        return RequestError(f"The body is not valid JSON: {context['error']} at character {path[0]}.")
    if not path:
        return RequestError("The body must be a JSON object.")
    field = str(path[0])
    for step in path[1:]:
        if isinstance(step, int):
            field += f"[{step}]"
        elif step.isidentifier() and step not in ("str", "int", "bool"):  # not the name of a union's branch
            field += f".{step}"
        else:
            break
    return RequestError(
        f"{field} is required." if problem["type"] == "missing" else f"{field}: {problem['msg']}.", field
    )


def unreadable(cause: BaseException) -> RequestError:
    """For a body that failed before it could be judged as JSON."""
    if isinstance(cause, UnicodeDecodeError):
        byte = f"byte {cause.start:,} is 0x{cause.object[cause.start]:02x}"
        return RequestError(f"The body is not valid UTF-8: {byte}. Encode it as UTF-8.")
    return RequestError(f"The body can't be read as JSON: {str(cause).partition(';')[0]}. Mend it.")


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        return error_response(request.url.path, 400, str(error), error.field, error.code)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return await refused(request, explain(error.errors()))

    @app.exception_handler(RecursionError)
    async def bottomless(request: Request, error: RecursionError) -> Response:
        return await refused(request, RequestError("A schema's references go too deep. Flatten it."))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        if error.status_code == 400 and error.__cause__:
            return await refused(request, unreadable(error.__cause__))
        message = f"{error.detail}: {request.method} {request.url.path}."
        if error.status_code == 404:
            message += " The base URL for OpenAI clients ends in /v1, and /openapi.json lists the routes."
        response = error_response(request.url.path, error.status_code, message)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(GenerationError)
    async def failed(request: Request, error: GenerationError) -> Response:
        return error_response(request.url.path, 429 if isinstance(error, OverloadError) else 503, str(error))

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> Response:
        message = f"The server failed with {type(error).__name__}. Its log has the details."
        response = error_response(request.url.path, 500, message)
        name_answer(response.headers, request.scope, 500)  # this handler is outside the guard
        return response
