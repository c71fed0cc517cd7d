"""The front of the replicas. It sends each conversation to the one that holds its prefix."""

import asyncio
import hashlib
import json
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from starlette.types import Message, Receive, Scope, Send

from tokenloom.protocols.hang_up import until_hang_up
from tokenloom.protocols.responses.ids import SESSION_DIGITS, is_reference, session_in
from tokenloom.protocols.wire import Json, anthropic_error_body, error_body, json_response, sse
from tokenloom.server.delivery import STALL_SECONDS
from tokenloom.server.errors import error_response, handle_errors

ASK_SECONDS, TRIES_A_REPLICA = 10, 8
PASSED_ON = ("type", "http_version", "method", "scheme", "path", "query_string", "api_key")
LOST = "The replica that had this request has failed. Send it again."
RAW_PROMPT_START = 256  # characters or tokens


def session_of(api_key: str, body: bytes) -> str:
    """A hash of what a conversation keeps: its scope, and all up to its first user message."""
    opening: Any = None
    with suppress(ValueError, AttributeError, TypeError, KeyError):  # the replica says what is wrong with it
        request = json.loads(body)
        turns = request.get("messages") or request.get("input") or request.get("prompt")
        if isinstance(turns, str) and "input" in request:
            turns = [{"role": "user", "content": turns}]
        if isinstance(turns[0], dict):
            first = next((at for at, turn in enumerate(turns) if turn.get("role") == "user"), 0)
            turns = [words(turn.get("content")) for turn in turns[: first + 1]]
        opening = [request.get("cache_salt") or "", turns[:RAW_PROMPT_START]]
    return hashlib.sha256(ascii([api_key, opening]).encode()).hexdigest()


def keeper_of(path: str, body: bytes) -> str | None:
    """The session of the replica that keeps a response which the request points at, if it points at any."""
    if not path.startswith("/v1/responses"):
        return None
    ids = path.split("/")
    with suppress(ValueError, AttributeError, TypeError):
        request = json.loads(body)
        ids.append(request.get("previous_response_id"))
        ids += [item.get("id") for item in request.get("input") if is_reference(item)]
    return next(filter(None, map(session_in, ids)), None)


def sessions_to_try(scope: Scope, body: bytes, most: int) -> list[str]:
    """If its own replica is full, a session goes by other names, always in the same order.

    They are short, since a response's id shows one, and must give away nothing about the key or the text.
    """
    if keeper := keeper_of(scope["path"], body):
        return [keeper]
    session = session_of(scope["api_key"], body)
    return [hashlib.sha256(f"{session}-{at}".encode()).hexdigest()[:SESSION_DIGITS] for at in range(most)]


def words(content: Any) -> Any:
    """Clients move their cache markers from part to part, and switch between a string and a list."""
    return "\n".join(str(part.get("text")) for part in content) if isinstance(content, list) else content


def passed_on(scope: Scope) -> Scope:
    betas = [header for header in scope["headers"] if header[0] == b"anthropic-beta"]
    headers = [(b"content-type", b"application/json"), *betas]
    return {key: scope[key] for key in PASSED_ON} | {"headers": headers}


class Merged:
    """Every replica's metrics, told apart by a label."""

    def __init__(self, texts: dict[int, bytes]) -> None:
        self._families: dict[str, Metric] = {}
        for rank, text in texts.items():
            for family in text_string_to_metric_families(text.decode()):
                merged = self._families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                merged.samples += [
                    each._replace(labels=each.labels | {"replica": str(rank)}) for each in family.samples
                ]

    def collect(self) -> list[Metric]:
        return list(self._families.values())


def create_ingress(handle: Any, count: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    handle_errors(app)

    async def ask_all(request: Request) -> tuple[dict[int, bytes], bool]:
        """The good answers by rank, and whether they are all that were asked for."""
        answers = []
        with suppress(RayError, RuntimeError, TimeoutError):  # there is no replica just now
            asked = handle.broadcast("whole", passed_on(request.scope), await request.body())
            answers = await asked.results_async(timeout_s=ASK_SECONDS, return_exceptions=True)
        good = [answer for answer in answers if isinstance(answer, tuple) and answer[1][0]["status"] == 200]
        return {rank: b"".join(part["body"] for part in parts[1:]) for rank, parts in good}, 0 < len(
            good
        ) == len(answers)

    @app.get("/health")
    async def health(request: Request) -> Response:
        if running := len((await ask_all(request))[0]):
            return json_response({"status": "ok", "replicas": running})
        return error_response("/health", 503, "No replica is running. Ray is starting new ones.")

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        return Response(generate_latest(Merged((await ask_all(request))[0])), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/stats")
    async def stats(request: Request) -> Json:
        totals: Json = {}
        for text in (await ask_all(request))[0].values():
            for drafter, counts in json.loads(text)["acceptance"].items():
                before = totals.get(drafter)
                totals[drafter] = {
                    name: list(map(sum, zip(own, before[name], strict=True))) if before else own
                    for name, own in counts.items()
                }
        return {"acceptance": totals}

    @app.delete("/v1/cache")
    async def forget(request: Request) -> Response:
        answers, complete = await ask_all(request)
        if not complete:
            return error_response(
                "/v1/cache", 503, "Not every replica erased the scope. Check the request, and send it again."
            )
        counts = list(map(json.loads, answers.values()))
        return json_response(
            counts[0] | {key: sum(each[key] for each in counts) for key in ("memory_blocks", "disk_blocks")}
        )

    async def answer(scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        sessions, said = await asyncio.to_thread(sessions_to_try, scope, body, TRIES_A_REPLICA * count), None
        for tries, session in enumerate(sessions, 1):
            routed = handle.options(method_name="stream", stream=True, session_id=session)
            passed = {**passed_on(scope), "replica_session": session}
            messages = routed.remote(passed, body, insist=tries == len(sessions))
            try:
                async for said in messages:
                    yield said
            finally:
                messages.cancel()
            if said:
                return

    async def forward(scope: Scope, receive: Receive, send: Send) -> None:
        await until_hang_up(
            relay(answer(scope, await Request(scope, receive).body()), scope, receive, send), receive
        )

    app.router.default = forward
    return app


async def relay(messages: AsyncGenerator[Message, None], scope: Scope, receive: Receive, send: Send) -> None:
    head: Message | None = None
    try:
        async for message in messages:
            head = head or message
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)
    except RayError:
        if head is None:
            await error_response(scope["path"], 503, LOST)(scope, receive, send)
        elif b"event-stream" in dict(head["headers"]).get(b"content-type", b""):
            error = (
                anthropic_error_body(500, LOST)
                if scope["path"] == "/v1/messages"
                else {"type": "error", "message": LOST, **error_body(500, LOST)}
            )
            await send({"type": "http.response.body", "body": f"event: error\n{sse(error)}".encode()})
    finally:
        await messages.aclose()
