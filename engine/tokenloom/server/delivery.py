"""Carries a job's events from the engine's thread to one HTTP client, for as long as it goes on reading."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from functools import partial

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tokenloom.errors import GenerationError
from tokenloom.protocols.hang_up import until_hang_up
from tokenloom.protocols.wire import Adapter, large_json_response
from tokenloom.server.alarm import Alarm
from tokenloom.server.errors import error_response
from tokenloom.server.metrics import Metrics
from tokenloom.server.request_log import log_request
from tokenloom.service.jobs import Job
from tokenloom.text.reply.events import Delta, Finish, raise_if_failed

KEEP_ALIVE_SECONDS = 10  # some clients give up on a silent connection
STALL_SECONDS = 60  # a client may leave a write unread so long
MOST_UNSENT = 16_384  # or be so many deltas behind
WRITE_BYTES, WRITE_DELTAS = 65_536, 128
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Follower:
    """Starts a job, and gathers its deltas. All of it runs on the event loop."""

    def __init__(self, job: Job, name: str, metrics: Metrics) -> None:
        self._job, self._name, self._metrics = job, name, metrics
        self._ready = asyncio.Event()
        self._arrived: deque[Delta] = deque()
        self._finishes: list[Finish] = []
        self._last_times: dict[int, float] = {}
        self._behind = False
        job.start(self._emit, asyncio.get_running_loop().call_soon_threadsafe)
        self._silence = Alarm(KEEP_ALIVE_SECONDS, self._ready.set)

    def close(self) -> None:
        self._silence.close()
        if len(self._finishes) < len(self._job.writers):
            self._job.cancel()

    async def arrivals(self) -> AsyncIterator[list[Delta]]:
        """What has arrived since the last time: at worst nothing, after a wait."""
        unfinished = len(self._job.writers)
        while unfinished:
            if not self._arrived:
                self._ready.clear()
                await self._ready.wait()
            self._silence.put_off()
            if self._behind:
                raise GenerationError("The reply was stopped, since it was being read too slowly.")
            deltas = [self._arrived.popleft() for _ in range(min(len(self._arrived), WRITE_DELTAS))]
            unfinished -= sum(delta.finish is not None for delta in deltas)
            yield deltas

    def _emit(self, delta: Delta) -> None:
        self._metrics.observe(delta, self._last_times)
        if delta.finish:  # here, since a client that has hung up is logged too
            self._finishes.append(delta.finish)
            if len(self._finishes) == len(self._job.writers):
                log_request(self._name, self._finishes)
        if len(self._arrived) >= MOST_UNSENT and not self._behind:
            self._behind = True
            self._job.cancel()
        self._arrived.append(delta)
        self._ready.set()


class Connection:
    """Writes a response, and calls `give_up` if the client leaves a write unread for too long."""

    def __init__(self, send: Send, request_id: str, give_up: Callable[[], None]) -> None:
        self._send, self._request_id, self._give_up = send, request_id, give_up
        self._writing, self._stall = False, Alarm(STALL_SECONDS, self._on_stall)

    async def begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        headers = [*headers, (b"x-request-id", self._request_id.encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, body: bytes, more: bool) -> None:
        self._writing = True
        for start in range(0, max(len(body), 1), WRITE_BYTES):
            self._stall.put_off()
            end = start + WRITE_BYTES
            await self._send(
                {"type": "http.response.body", "body": body[start:end], "more_body": more or end < len(body)}
            )
        self._writing = False

    def close(self) -> None:
        self._stall.close()

    def _on_stall(self) -> None:
        if self._writing:
            self.close()
            self._give_up()


class JobResponse(Response):
    def __init__(self, job: Job, adapter: Adapter, metrics: Metrics, stream: bool) -> None:
        super().__init__()
        self._job, self._adapter, self._metrics, self._stream = job, adapter, metrics, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(Follower(self._job, self._adapter.id, self._metrics)) as follower:
            await until_hang_up(self._answer(follower, scope, send), receive)

    async def _answer(self, follower: Follower, scope: Scope, send: Send) -> None:
        async with asyncio.timeout(None) as deadline:
            with closing(Connection(send, self._adapter.id, partial(deadline.reschedule, 0))) as client:
                if self._stream:
                    await self._send_stream(follower, client)
                else:
                    await self._send_whole(follower, scope, client)

    async def _send_whole(self, follower: Follower, scope: Scope, client: Connection) -> None:
        collected: list[Delta] = []
        try:
            async for deltas in follower.arrivals():
                for delta in deltas:
                    raise_if_failed(delta)
                collected += deltas
            response = await asyncio.to_thread(lambda: large_json_response(self._adapter.whole(collected)))
        except GenerationError as error:
            response = error_response(scope["path"], 500, str(error))
        await client.begin(response.status_code, response.raw_headers)
        await client.write(bytes(response.body), more=False)

    async def _send_stream(self, follower: Follower, client: Connection) -> None:
        lines: list[str] = []
        await client.begin(200, STREAM_HEADERS)
        try:
            async for deltas in follower.arrivals():
                for delta in deltas:
                    raise_if_failed(delta)
                    lines += self._adapter.streamed(delta)
                    if delta.scored:  # a whole prompt's scores take long to write
                        await client.write("".join(lines).encode(), more=True)
                        lines.clear()
                        await asyncio.sleep(0)
                await client.write("".join(lines).encode() or b": keep-alive\n\n", more=True)
                lines.clear()
            lines += self._adapter.ending()
        except GenerationError as error:
            lines += self._adapter.failure(str(error))
        await client.write("".join(lines).encode(), more=False)
