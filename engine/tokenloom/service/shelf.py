"""Holds the models that a server offers, and keeps as many of them loaded as fit.

A model's time in memory, from its loading to its unloading, is a `Stay`. A request joins its model's stay, or
begins a new one, and holds it until the reply has been sent. Stays are loaded one at a time, in order.

Where memory is short, the stay that has been idle longest is ended. If none is idle, one is closed to new
requests and ends when its last has finished. Its later requests begin a new stay, which waits its turn, so
neither model can keep the other out.

All of this runs on the event loop, and so needs no lock but the one that keeps the order.
"""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Self, TypeVar

from tokenloom.core.view import Totals
from tokenloom.devices.memory import return_freed_memory
from tokenloom.errors import GenerationError, LoadError
from tokenloom.service.embedder import Embedder
from tokenloom.service.service import Service

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False, kw_only=True)
class Model:
    name: str
    context: int  # that it has, or will have once it is loaded
    load: Callable[[], Service]
    need: int = 0  # the bytes of its weights and of its KV cache when that is full
    given: str = ""  # its name as the user typed it
    defaults: Mapping[str, float] = field(default_factory=dict)  # for fields that a request leaves out


@dataclass(slots=True, eq=False)
class Stay:
    model: Model
    service: Service | None = None
    loading: asyncio.Task[None] | None = None
    requests: int = 0
    used: float = 0
    idle: asyncio.Event = field(default_factory=asyncio.Event)  # set whenever the last request leaves


class Shelf:
    def __init__(
        self,
        models: Sequence[Model],
        room: Callable[[], int] = lambda: 0,
        embedder: Embedder | None = None,
        cache_ttl: float | None = None,
    ) -> None:
        """`room` says how many bytes the loaded ones may take together just now."""
        self.models, self.embedder, self.cache_ttl, self._room = models, embedder, cache_ttl, room
        self._loaded: list[Stay] = []
        self._joinable: dict[Model, Stay] = {}
        self._turn = asyncio.Lock()
        self._loader = ThreadPoolExecutor(1, "tokenloom-loader")
        self._past = Totals()  # of the stays that have ended

    def load_first(self) -> Self:
        """Before the server starts."""
        first = self.models[0]
        service = first.load()
        first.context, self._joinable[first] = service.context, Stay(first, service)
        self._loaded.append(self._joinable[first])
        return self

    def find(self, name: object) -> Model:
        """People type any name, so an unknown one gets the first model."""
        typed = str(name).strip().lower()
        exact = [model for model in self.models if name == model.name]
        alike = [model for model in self.models if typed in (model.name.lower(), model.given.lower())]
        return (*exact, *alike, self.models[0])[0]

    @property
    def loaded(self) -> dict[Model, Service]:
        return {stay.model: stay.service for stay in list(self._loaded) if stay.service}

    @property
    def failure(self) -> str | None:
        return next(filter(None, (service.view.failure for service in self.loaded.values())), None)

    def totals(self) -> Totals:
        return sum((service.view.totals() for service in self.loaded.values()), self._past)

    @asynccontextmanager
    async def using(self, model: Model) -> AsyncIterator[Service]:
        """Loads the model if need be, and keeps it loaded until the block ends."""
        if not (stay := self._joinable.get(model)):
            stay = self._joinable[model] = Stay(model)
            stay.loading = asyncio.create_task(self._begin(stay))
        stay.requests += 1
        try:
            if stay.loading:
                await asyncio.shield(stay.loading)  # others may be waiting for it too
            assert stay.service
            yield stay.service
        finally:
            stay.requests, stay.used = stay.requests - 1, time.monotonic()
            if not stay.requests:
                stay.idle.set()

    async def forget(self, api_key: str, cache_salt: str) -> tuple[int, int]:
        """Erases one scope from every model, and says how many blocks it had in memory and on disk."""
        async with self._turn:  # so that no model comes or goes meanwhile
            if not self._loaded:
                raise GenerationError(
                    "No model is loaded to erase the cache with. Ask for one, and try again."
                )
            erasing = [
                self._on_loader(partial(each.forget, api_key, cache_salt)) for each in self.loaded.values()
            ]
            counts = await asyncio.gather(*erasing)  # if one fails, the others still go on
        return sum(memory for memory, _ in counts), sum(disk for _, disk in counts)

    def describe(self) -> dict[str, str]:
        """The table that `tokenloom serve` starts with."""
        first, *others = self.models
        table = dict(self.loaded[first].description)
        if others:
            table["on first use"] = ", ".join(f"{each.name} ({each.context:,} tokens)" for each in others)
        if self.embedder:
            table["embeddings"] = self.embedder.name
        return table

    def close(self) -> None:
        self._loader.shutdown()
        for service in self.loaded.values():
            service.close()
        if self.embedder:
            self.embedder.close()

    async def _begin(self, stay: Stay) -> None:
        model = stay.model
        async with self._turn:
            try:
                await self._make_room(model.need)
                began = time.monotonic()
                log.info("Loading %s.", model.name)
                stay.service = await self._on_loader(model.load)
            except Exception as error:
                del self._joinable[model]  # so the next request tries again
                log.error(
                    "%s can't be loaded: %s", model.name, error, exc_info=not isinstance(error, LoadError)
                )
                cause = error if isinstance(error, LoadError) else "The server's log has the details."
                raise GenerationError(f"{model.name} can't be loaded. {cause}") from None
            model.context = stay.service.context
            self._loaded.append(stay)
            log.info("Loaded %s in %.1f s.", model.name, time.monotonic() - began)

    async def _make_room(self, need: int) -> None:
        while self._loaded and sum(each.model.need for each in self._loaded) + need > self._room():
            await self._end(min(self._loaded, key=lambda each: (each.requests > 0, each.used)))

    async def _end(self, stay: Stay) -> None:
        del self._joinable[stay.model]
        while stay.requests:
            stay.idle.clear()
            await stay.idle.wait()
        assert stay.service
        self._loaded.remove(stay)
        self._past += stay.service.view.totals()
        await self._on_loader(lambda: unload(stay))
        log.info("Unloaded %s, to make room.", stay.model.name)

    async def _on_loader(self, work: Callable[[], T]) -> T:
        """Always the same thread, since the allocator keeps spare memory apart for each."""
        return await asyncio.get_running_loop().run_in_executor(self._loader, work)


def unload(stay: Stay) -> None:
    assert stay.service
    stay.service.close()
    stay.service = None
    gc.collect()  # for its tokenizer and its grammars
    return_freed_memory()
