"""The models and their whole app, as a Ray Serve replica. ASGI's own messages cross the hop."""

import asyncio
import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from ray import serve
from ray.serve._private import replica as serve_replica
from starlette.types import Message, Scope

from tokenloom.errors import GenerationError, LoadError
from tokenloom.options import Listed
from tokenloom.server.app import create_app
from tokenloom.server.log import PatientStream, log_to_stderr
from tokenloom.server.process import favour_the_engine
from tokenloom.service.stocking import stock_shelf


def keep_to_loopback() -> None:
    """Serve opens a port for each replica on every interface, with no setting for it, once ours is made."""
    listen = serve_replica.add_port_to_grpc_server
    serve_replica.add_port_to_grpc_server = lambda server, address: listen(server, "127.0.0.1:0")


class Replica:
    def __init__(self, listed: list[Listed], embedding_model: str | None, share: int, local: bool) -> None:
        sys.stderr = PatientStream()
        log_to_stderr()
        if local:
            keep_to_loopback()
        self._room = share  # for more requests
        self._rank, self._refusal = serve.get_replica_context().rank.rank, None
        if folder := listed[0].options.cache_dir:
            own = str(Path(folder, f"replica-{self._rank}"))
            listed = [each._replace(options=replace(each.options, cache_dir=own)) for each in listed]
        try:
            self._shelf = stock_shelf(listed, embedding_model).load_first()
        except LoadError as error:  # kept, so that it reaches the user as itself and not in Ray's traceback
            self._refusal = str(error)
            return
        self._app = create_app(self._shelf)
        favour_the_engine()

    async def describe(self) -> dict[str, str] | str:
        return self._refusal or self._shelf.describe()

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
        if self._refusal is None and self._shelf.failure:
            raise GenerationError(self._shelf.failure)

    def __del__(self) -> None:
        if self._refusal is None:
            self._shelf.close()
