"""One engine and its whole app, as a Ray Serve replica. ASGI's own messages cross the hop."""

import asyncio
import logging
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from ray import serve
from starlette.types import Message, Scope

from tokenloom.errors import GenerationError, LoadError
from tokenloom.options import Options
from tokenloom.server.app import create_app
from tokenloom.server.process import favour_the_engine
from tokenloom.service import Service


class Replica:
    def __init__(self, model: str, options: Options, embedding_model: str | None) -> None:
        logging.getLogger("tokenloom").setLevel(logging.INFO)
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
        return self._refusal or self._service.describe()

    async def stream(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """Cancelling this is the client's hanging up."""
        requests, replies = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        requests.put_nowait({"type": "http.request", "body": body})
        task = asyncio.ensure_future(self._app(scope, requests.get, replies.put))
        task.add_done_callback(lambda _: replies.put_nowait(None))
        try:
            while message := await replies.get():
                yield message
            task.result()
        finally:
            task.cancel()

    async def whole(self, scope: Scope, body: bytes) -> tuple[int, list[Message]]:
        return self._rank, [message async for message in self.stream(scope, body)]

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if self._refusal is None and self._service.failure:
            raise GenerationError(self._service.failure)

    def __del__(self) -> None:
        if self._refusal is None:
            self._service.close()
