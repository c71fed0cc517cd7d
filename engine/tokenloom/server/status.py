"""The routes that are about the whole server: its health, its models, its figures and its cache."""

import time
from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tokenloom.cache.prefix import scope_of
from tokenloom.errors import GenerationError
from tokenloom.protocols.anthropic_models import model_card, model_list
from tokenloom.protocols.responses.store import ResponseStore
from tokenloom.protocols.wire import Body, Json, Key
from tokenloom.server.metrics import Metrics
from tokenloom.service.model import Model
from tokenloom.service.shelf import Shelf


class Salted(Body, extra="forbid"):
    """Other fields are refused: if `cache_salt` were misspelt, the scope with no salt would be erased."""

    cache_salt: str = ""


def status_routes(shelf: Shelf, counters: Metrics, store: ResponseStore) -> APIRouter:
    router = APIRouter()
    common = {"object": "model", "created": int(time.time()), "owned_by": "tokenloom"}

    def card_of(model: Model) -> Json:
        return {"id": model.name, **common, "max_model_len": model.context, "loaded": model in shelf.loaded}

    def cards() -> list[Json]:
        listed = list(map(card_of, shelf.models))
        if embedder := shelf.embedder:
            context = embedder.spec.max_context
            listed.append({"id": embedder.name, **common, "max_model_len": context, "task": "embed"})
        return listed

    @router.get("/health")
    async def health() -> Json:
        if failure := shelf.failure:
            raise GenerationError(failure)
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(counters.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/models")
    async def models() -> Json:
        return model_list(cards())

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return model_card(next((each for each in cards() if each["id"] == name), card_of(shelf.find(name))))

    @router.get("/v1/stats")
    async def stats() -> Json:
        return {"acceptance": {name: asdict(counts) for name, counts in shelf.totals().acceptance.items()}}

    @router.delete("/v1/cache")
    async def forget(key: Key, query: Annotated[Salted, Query()], body: Salted | None = None) -> Json:
        salt = query.cache_salt or (body.cache_salt if body else "")
        store.forget(scope_of(key, salt))
        memory, disk = await shelf.forget(key, salt)
        return {"deleted": True, "memory_blocks": memory, "disk_blocks": disk}

    return router
