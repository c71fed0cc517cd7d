"""One engine and its whole app, as a Ray Serve replica. ASGI's own messages cross the hop."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from ray import serve
from ray.serve._private import replica as serve_replica
from starlette.types import Message, Scope

from tokenloom.errors import GenerationError, LoadError
from tokenloom.options import Options
from tokenloom.server.app import create_app
from tokenloom.server.process import favour_the_engine, log_to_stderr
from tokenloom.service.service import Service


def keep_to_loopback() -> None:
    """Serve opens a port for each replica on every interface, with no setting for it, once ours is made."""
    listen = serve_replica.add_port_to_grpc_server
    serve_replica.add_port_to_grpc_server = lambda server, address: listen(server, "127.0.0.1:0")


class Replica:
    def __init__(
        self, model: str, options: Options, embedding_model: str | None, share: int, local: bool
    ) -> None:
        log_to_stderr()
        if local:
            keep_to_loopback()
        self._room = share  # for more requests
        self._rank, self._refusal = serve.get_replica_context().rank.rank, None
        if options.cache_dir:
            options = replace(options, cache_dir=str(Path(options.cache_dir, f"replica-{self._rank}")))
        try:
            self._service = Service(model, options, embedding_model)
        except LoadError as error:  # kept, so that it reaches the user as itself and not in Ray's traceback
            self._refusal = str(error)
            return
        self._app = create_app(self._service)
        favour_the_engine()

    async def describe(self) -> dict[str, str] | str:
        return self._refusal or self._service.description

    async def stream(self, scope: Scope, body: bytes, insist: bool) -> AsyncIterator[Message]:
        """A full replica says nothing. Cancelling this is the client's hanging up."""
        if self._room <= 0 and not insist:
            return
        self._room -= 1
        requests, replies = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        requests.put_nowait({"type": "http.request", "body": body})
        task = asyncio.ensure_future(self._app(scope, requests.get, replies.put))
        task.add_done_callback(lambda _: replies.put_nowait(None))
        try:
            while message := await replies.get():
                yield message
            task.result()
        finally:
            self._room += 1
            task.cancel()

    async def whole(self, scope: Scope, body: bytes) -> tuple[int, list[Message]]:
        return self._rank, [message async for message in self.stream(scope, body, insist=True)]

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if self._refusal is None and self._service.view.failure:
            raise GenerationError(self._service.view.failure)

    def __del__(self) -> None:
        if self._refusal is None:
            self._service.close()
