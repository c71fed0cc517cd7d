"""Holds the models that a server offers, and keeps as many of them loaded as fit.

Each model has a `Spot`. A request runs there at once if the model is loaded, and holds it until its reply has
been sent. Otherwise it waits with the others that want that model, and the spots are opened one at a time.

Where memory is short, the model that has been idle longest is unloaded. If none is idle, one spot is closed
to new requests until its last has finished. Those new requests wait their turn, so neither model can keep the
other out. If everybody who waits for a model hangs up, nothing is unloaded for it.

All the deciding is done on the event loop, and so needs no lock but the one that keeps the order. One other
thread does the loading, unloading and erasing.
"""

import asyncio
import gc
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Self, TypeVar

from tokenloom.core.view import Totals
from tokenloom.devices.memory import return_freed_memory
from tokenloom.errors import GenerationError, LoadError
from tokenloom.service.embedder import Embedder
from tokenloom.service.model import Model
from tokenloom.service.service import Service
from tokenloom.text.prompt.builder import PromptBuilder

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Spot:
    model: Model
    service: Service | None = None
    running: set[object] = field(default_factory=set)  # a ticket for each request
    waiting: set[object] = field(default_factory=set)
    opening: asyncio.Task[None] | None = None  # which lets in all that wait
    closed: bool = False
    used: float = 0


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
        self._spots = {model: Spot(model) for model in models}
        self._turn, self._somebody_left = asyncio.Lock(), asyncio.Event()
        self._loader = ThreadPoolExecutor(1, "tokenloom-loader")
        self._past = Totals()  # of the services that have been unloaded

    def load_first(self) -> Self:
        """Before the server starts."""
        self._load(self._spots[self.models[0]])
        return self

    def find(self, name: object) -> Model:
        """People type any name, so an unknown one gets the first model."""
        typed = str(name).strip().lower()
        exact = [model for model in self.models if name == model.name]
        alike = [model for model in self.models if typed in (model.name.lower(), model.given.lower())]
        ownerless = [model for model in self.models if typed == model.name.lower().rpartition("/")[2]]
        return (*exact, *alike, *ownerless, self.models[0])[0]

    @property
    def loaded(self) -> dict[Model, Service]:
        return {model: service for model, spot in self._spots.items() if (service := spot.service)}

    @property
    def failure(self) -> str | None:
        return next(filter(None, (service.view.failure for service in self.loaded.values())), None)

    def totals(self) -> Totals:
        return sum((service.view.totals() for service in self.loaded.values()), self._past)

    def is_ready(self, model: Model) -> bool:
        return model in self.loaded and not self._spots[model].closed

    @asynccontextmanager
    async def using(self, model: Model) -> AsyncIterator[Service]:
        """Loads the model if need be, and keeps it loaded until the block ends."""
        spot, ticket = self._spots[model], object()
        try:
            if self.is_ready(model):
                spot.running.add(ticket)
            else:
                spot.waiting.add(ticket)
                spot.opening = spot.opening or asyncio.create_task(self._open(spot))
                await asyncio.shield(spot.opening)  # others may be waiting for it too
            assert spot.service
            yield spot.service
        finally:
            spot.running.discard(ticket)
            spot.waiting.discard(ticket)
            spot.used = time.monotonic()
            self._somebody_left.set()

    async def prompts_of(self, model: Model) -> PromptBuilder:
        """Counting tokens needs no weights, so it unloads nobody's model."""
        service = self._spots[model].service
        return service.prompts if service else await asyncio.to_thread(model.prompts)

    async def forget(self, api_key: str, cache_salt: str) -> tuple[int, int]:
        """Erases one scope from every model, and says how many blocks it had in memory and on disk."""
        counts: list[tuple[int, int]] = []

        def erase(service: Service) -> None:
            counts.append(service.forget(api_key, cache_salt))

        def erase_all() -> None:
            with ExitStack() as erasures:  # if one fails, the others still go on
                for service in self.loaded.values():
                    erasures.callback(erase, service)

        await self._on_loader(erase_all)  # there, so that no model comes or goes meanwhile
        if not counts:  # any loaded model can reach the files of them all
            async with self.using(self.models[0]):
                await self._on_loader(erase_all)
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

    async def _open(self, spot: Spot) -> None:
        model = spot.model
        async with self._turn:
            try:
                if not spot.service:
                    await self._on_loader(model.refresh)  # first, so that a broken one unloads no other
                    await self._make_room(spot)
                if spot.waiting and not spot.service:
                    began = time.monotonic()
                    log.info("Loading %s.", model.name)
                    await self._on_loader(partial(self._load, spot))
                    seconds = time.monotonic() - began
                    log.info("Loaded %s in %.1f s. Its context is %d.", model.name, seconds, model.context)
                spot.running |= spot.waiting
            except Exception as error:
                log.error(
                    "%s can't be loaded: %s", model.name, error, exc_info=not isinstance(error, LoadError)
                )
                cause = error if isinstance(error, LoadError) else "The server's log has the details."
                raise GenerationError(f"{model.name} can't be loaded. {cause}") from None
            finally:
                spot.waiting.clear()
                spot.opening = None

    async def _make_room(self, wanted: Spot) -> None:
        while wanted.waiting and (loaded := [spot for spot in self._spots.values() if spot.service]):
            if sum(spot.model.need for spot in loaded) + wanted.model.need <= self._room():
                return
            leaving = min(loaded, key=lambda spot: (bool(spot.running), spot.used))
            leaving.closed = True
            try:
                await self._unload_when_idle(leaving, wanted)
            finally:
                leaving.closed = False

    async def _unload_when_idle(self, spot: Spot, wanted: Spot) -> None:
        if spot.running:
            log.info("%s waits for the requests of %s to finish.", wanted.model.name, spot.model.name)
        while spot.running and wanted.waiting:
            self._somebody_left.clear()
            await self._somebody_left.wait()
        if wanted.waiting and spot.service:
            self._past += spot.service.view.totals()
            leaving, spot.service = [spot.service], None
            await self._on_loader(partial(unload, leaving))
            log.info("Unloaded %s, to make room.", spot.model.name)

    async def _on_loader(self, work: Callable[[], T]) -> T:
        """Always the same thread, since the allocator keeps spare memory apart for each."""
        return await asyncio.get_running_loop().run_in_executor(self._loader, work)

    def _load(self, spot: Spot) -> None:
        service = spot.model.load()
        spot.model.context, spot.service = service.context, service


def unload(services: list[Service]) -> None:
    """It empties the list, so that nothing refers to the service any more."""
    services.pop().close()
    gc.collect()  # for its tokenizer and its grammars
    return_freed_memory()
