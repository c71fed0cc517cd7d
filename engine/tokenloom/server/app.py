"""The routes. Those that tokenise are plain functions, which FastAPI runs off the event loop."""

import time
from dataclasses import asdict
from typing import Annotated

from fastapi import FastAPI, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tokenloom.errors import GenerationError
from tokenloom.server.anthropic import MessagesRequest, messages
from tokenloom.server.chat import ChatRequest, chat
from tokenloom.server.completions import CompletionRequest, complete
from tokenloom.server.embeddings import EmbeddingsRequest, embeddings
from tokenloom.server.errors import handle_errors
from tokenloom.server.guard import Key
from tokenloom.server.inspector import inspector_routes
from tokenloom.server.metrics import Metrics
from tokenloom.server.responses import ResponsesRequest, respond
from tokenloom.server.story import story_routes
from tokenloom.server.tokens import token_routes
from tokenloom.server.wire import Body, Json
from tokenloom.service import Service


class Salted(Body, extra="forbid"):  # a misspelt salt would erase another scope
    cache_salt: str = ""


def create_app(service: Service) -> FastAPI:
    """It expects `guard` to stand before it, here or at the replicas' ingress."""
    # Its pages of docs would load from other hosts, and its 422 is never sent.
    refusal = {"description": "A refusal, whose `error` has a `message` that names the cause"}
    app = FastAPI(title="tokenloom", docs_url=None, redoc_url=None, responses={"4XX": refusal})
    app.state.metrics = Metrics(service.engine)
    handle_errors(app)
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tokenloom",
        "max_model_len": service.context,
    }

    cards = [card]
    if embedder := service.embedder:
        cards.append(
            card | {"id": embedder.name, "max_model_len": embedder.spec.max_context, "task": "embed"}
        )

    @app.get("/health")
    async def health() -> Json:
        if service.failure:
            raise GenerationError(service.failure)
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": cards}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return next((each for each in cards if each["id"] == name), card)

    @app.get("/v1/stats")
    async def stats() -> Json:
        acceptance = dict(service.engine.speculator.acceptance)
        return {"acceptance": {drafter: asdict(counts) for drafter, counts in acceptance.items()}}

    @app.delete("/v1/cache")
    def forget(key: Key, query: Annotated[Salted, Query()], body: Salted | None = None) -> Json:
        memory, disk = service.forget(key, query.cache_salt or (body.cache_salt if body else ""))
        return {"deleted": True, "memory_blocks": memory, "disk_blocks": disk}

    @app.post("/v1/completions")
    def completions(body: CompletionRequest, key: Key) -> Response:
        return complete(service, body, key)

    @app.post("/v1/chat/completions")
    def chat_completions(body: ChatRequest, key: Key) -> Response:
        return chat(service, body, key)

    @app.post("/v1/responses")
    def responses(body: ResponsesRequest, key: Key) -> Response:
        return respond(service, body, key)

    @app.post("/v1/messages")
    def anthropic_messages(body: MessagesRequest, key: Key) -> Response:
        return messages(service, body, key)

    @app.post("/v1/embeddings")
    def embed(body: EmbeddingsRequest) -> Response:
        return embeddings(service, body)

    for routes in (token_routes, inspector_routes, story_routes):
        app.include_router(routes(service))
    return app
