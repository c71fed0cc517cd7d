"""Carries a job's events from the engine's thread to one HTTP client, and cancels it if they hang up."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tokenloom.errors import GenerationError
from tokenloom.server.journal import log_request
from tokenloom.server.wire import Adapter, json_response
from tokenloom.service import Job, Service
from tokenloom.text.events import Delta, Finish, raise_if_failed

KEEP_ALIVE_SECONDS = 10  # some clients give up on a silent connection
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


async def follow(service: Service, job: Job, name: str) -> AsyncGenerator[list[Delta], None]:
    """Starts the job, and yields what has arrived since the last time: at worst nothing, after a wait."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    arrived: deque[Delta] = deque()
    finishes: list[Finish] = []

    def emit(delta: Delta) -> None:
        if delta.finish:  # here, since a client that has hung up is logged too
            finishes.append(delta.finish)
            if len(finishes) == len(job.writers):
                log_request(name, finishes)
        arrived.append(delta)
        with suppress(RuntimeError):  # the loop is closed: the server has stopped
            loop.call_soon_threadsafe(ready.set)

    unfinished = len(job.writers)
    service.start(job, emit)
    try:
        while unfinished:
            timer = loop.call_later(KEEP_ALIVE_SECONDS, ready.set)
            await ready.wait()
            timer.cancel()
            ready.clear()
            deltas = [arrived.popleft() for _ in range(len(arrived))]
            unfinished -= sum(delta.finish is not None for delta in deltas)
            yield deltas
    finally:
        if unfinished:
            service.cancel(job)


class JobResponse(Response):
    def __init__(self, service: Service, job: Job, adapter: Adapter, stream: bool) -> None:
        super().__init__()
        self._service, self._job, self._adapter, self._stream = service, job, adapter, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answer = self._send_stream(send) if self._stream else self._send_whole(scope, receive, send)
        tasks = [asyncio.create_task(answer), asyncio.create_task(hang_up())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        collected: list[Delta] = []
        async with aclosing(follow(self._service, self._job, self._adapter.id)) as arrivals:
            async for deltas in arrivals:
                for delta in deltas:
                    raise_if_failed(delta)
                collected += deltas
        await json_response(self._adapter.whole(collected))(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        lines: list[str] = []

        async def flush(more: bool) -> None:
            body = "".join(lines) or ": keep-alive\n\n"
            lines.clear()
            await send({"type": "http.response.body", "body": body.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async with aclosing(follow(self._service, self._job, self._adapter.id)) as arrivals:
                async for deltas in arrivals:
                    for delta in deltas:
                        raise_if_failed(delta)
                        lines += self._adapter.streamed(delta)
                    await flush(more=True)
            lines += self._adapter.ending()
        except GenerationError as error:
            lines += self._adapter.failure(str(error))
        await flush(more=False)
