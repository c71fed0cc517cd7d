"""The routes. Those that make a reply all take the same short way, which is `answer`.

Routes that tokenise are plain functions, which FastAPI runs off the event loop.
"""

import time
from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tokenloom.cache.prefix import scope_of
from tokenloom.errors import GenerationError
from tokenloom.inspector.routes import inspector_routes
from tokenloom.inspector.trace import TraceRequest
from tokenloom.protocols.anthropic import MessagesRequest
from tokenloom.protocols.anthropic_models import model_card, model_list
from tokenloom.protocols.chat import ChatRequest
from tokenloom.protocols.completions import CompletionRequest
from tokenloom.protocols.embeddings import embedding_routes
from tokenloom.protocols.responses.request import ResponsesRequest, read_turn
from tokenloom.protocols.responses.routes import response_routes
from tokenloom.protocols.responses.store import ResponseStore
from tokenloom.protocols.tokens import token_routes
from tokenloom.protocols.wire import Body, Json, Key, ReplyRequest
from tokenloom.server.delivery import JobResponse
from tokenloom.server.errors import handle_errors
from tokenloom.server.metrics import Metrics
from tokenloom.service.jobs import JobBuilder
from tokenloom.service.service import Service


def reply_routes(jobs: JobBuilder, metrics: Metrics, store: ResponseStore) -> APIRouter:
    router = APIRouter()

    def answer(body: ReplyRequest, api_key: str, stream: bool) -> Response:
        # Each protocol's body says what is asked in the same terms. The key decides whose cache is used.
        job = jobs.build(body.job_spec(), api_key)
        # When FastAPI sends this response, it calls `job.start`. The adapter writes each piece of the reply
        # in the body's protocol, and the client gets those as they come, or all together at the end.
        return JobResponse(job, body.adapter(job), metrics, stream)

    @router.post("/v1/completions")
    def completions(body: CompletionRequest, key: Key) -> Response:
        return answer(body, key, body.stream)

    @router.post("/v1/chat/completions")
    def chat_completions(body: ChatRequest, key: Key) -> Response:
        return answer(body, key, body.stream)

    @router.post("/v1/responses")
    def responses(body: ResponsesRequest, key: Key, request: Request) -> Response:
        turn = read_turn(body, key, store, jobs.prompts, request.scope.get("replica_session", ""))
        return answer(turn, key, body.stream)

    @router.post("/v1/messages")
    def anthropic_messages(body: MessagesRequest, key: Key, request: Request) -> Response:
        return answer(body.with_betas(",".join(request.headers.getlist("anthropic-beta"))), key, body.stream)

    @router.post("/inspect/story", deprecated=True)  # the same route, for callers that know it by this name
    @router.post("/inspect/trace")
    def trace(body: TraceRequest, key: Key) -> Response:
        """A chat completion, with its prompt's tokens and what each step did for it."""
        return answer(body, key, stream=False)

    return router


class Salted(Body, extra="forbid"):
    """Other fields are refused: if `cache_salt` were misspelt, the scope with no salt would be erased."""

    cache_salt: str = ""


def status_routes(service: Service, counters: Metrics, store: ResponseStore) -> APIRouter:
    router = APIRouter()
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

    @router.get("/health")
    async def health() -> Json:
        if service.view.failure:
            raise GenerationError(service.view.failure)
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(counters.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/models")
    async def models() -> Json:
        return model_list(cards)

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return model_card(next((each for each in cards if each["id"] == name), card))

    @router.get("/v1/stats")
    async def stats() -> Json:
        return {"acceptance": {name: asdict(counts) for name, counts in service.view.acceptance().items()}}

    @router.delete("/v1/cache")
    def forget(key: Key, query: Annotated[Salted, Query()], body: Salted | None = None) -> Json:
        salt = query.cache_salt or (body.cache_salt if body else "")
        store.forget(scope_of(key, salt))
        memory, disk = service.forget(key, salt)
        return {"deleted": True, "memory_blocks": memory, "disk_blocks": disk}

    return router


def create_app(service: Service) -> FastAPI:
    """The app checks no keys or limits itself. `guard.py` does that, in front of it."""
    # FastAPI's pages of docs would load from other hosts, and our errors take the place of its status 422.
    refusal = {"description": "A refusal, whose `error` has a `message` that names the cause"}
    app = FastAPI(title="tokenloom", docs_url=None, redoc_url=None, responses={"4XX": refusal})
    handle_errors(app)
    metrics, store = Metrics(service.view), ResponseStore(service.view.cache_ttl)
    app.include_router(reply_routes(service.jobs, metrics, store))
    app.include_router(response_routes(store, service.prompts))
    app.include_router(status_routes(service, metrics, store))
    app.include_router(embedding_routes(service))
    app.include_router(token_routes(service.prompts))
    app.include_router(inspector_routes(service.name, service.prompts, service.view))
    return app
