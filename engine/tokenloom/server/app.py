"""The routes. Those that make a reply all take the same short way, which is `answer`.

FastAPI gives each the model that the request names, as `Named`, and a `Load` that gets it ready. Tokenising
may take a while, so `OffLoop` runs it on another thread.
"""

from collections import defaultdict

from fastapi import APIRouter, FastAPI, Request, Response

from tokenloom.inspector.routes import inspector_routes
from tokenloom.inspector.trace import TraceRequest
from tokenloom.protocols.anthropic import MessagesRequest
from tokenloom.protocols.chat import ChatRequest
from tokenloom.protocols.completions import CompletionRequest
from tokenloom.protocols.embeddings import embedding_routes
from tokenloom.protocols.lane import Lane, OffLoop
from tokenloom.protocols.responses.request import ResponsesRequest, read_turn
from tokenloom.protocols.responses.routes import response_routes
from tokenloom.protocols.responses.store import ResponseStore
from tokenloom.protocols.served import Load, Named
from tokenloom.protocols.tokens import token_routes
from tokenloom.protocols.wire import Key, ReplyRequest
from tokenloom.server.delivery import JobResponse
from tokenloom.server.errors import handle_errors
from tokenloom.server.metrics import Metrics
from tokenloom.server.status import status_routes
from tokenloom.service.service import Service
from tokenloom.service.shelf import Shelf


def reply_routes(metrics: Metrics, store: ResponseStore) -> APIRouter:
    router = APIRouter()

    def answer(body: ReplyRequest, service: Service, api_key: str, stream: bool) -> Response:
        # Each protocol's body says what is asked in the same terms. The key decides whose cache is used.
        job = service.jobs.build(body.job_spec(), api_key)
        # When FastAPI sends this response, it calls `job.start`. The adapter writes each piece of the reply
        # in the body's protocol, and the client gets those as they come, or all together at the end.
        return JobResponse(job, body.adapter(job), metrics, stream)

    @router.post("/v1/completions")
    async def completions(
        body: CompletionRequest, key: Key, model: Named, load: Load, run: OffLoop
    ) -> Response:
        return await run(answer, body.with_defaults(model.defaults), await load(), key, body.stream)

    @router.post("/v1/chat/completions")
    async def chat_completions(
        body: ChatRequest, key: Key, model: Named, load: Load, run: OffLoop
    ) -> Response:
        return await run(answer, body.with_defaults(model.defaults), await load(), key, body.stream)

    @router.post("/v1/responses")
    async def responses(
        body: ResponsesRequest, key: Key, model: Named, load: Load, run: OffLoop, request: Request
    ) -> Response:
        body, service = body.with_defaults(model.defaults), await load()
        session = request.scope.get("replica_session", "")
        turn = await run(read_turn, body, key, store, service.prompts, session)
        return await run(answer, turn, service, key, body.stream)

    @router.post("/v1/messages")
    async def anthropic_messages(
        body: MessagesRequest, key: Key, model: Named, load: Load, run: OffLoop, request: Request
    ) -> Response:
        betas = ",".join(request.headers.getlist("anthropic-beta"))
        return await run(
            answer, body.with_defaults(model.defaults).with_betas(betas), await load(), key, body.stream
        )

    @router.post("/inspect/story", deprecated=True)  # the same route, for callers that know it by this name
    @router.post("/inspect/trace")
    async def trace(body: TraceRequest, key: Key, load: Load, run: OffLoop) -> Response:
        """A chat completion, with its prompt's tokens and what each step did for it."""
        return await run(answer, body, await load(), key, False)

    return router


def create_app(shelf: Shelf) -> FastAPI:
    """The app checks no keys or limits itself. `guard.py` does that, in front of it."""
    # FastAPI's pages of docs would load from other hosts, and our errors take the place of its status 422.
    refusal = {"description": "A refusal, whose `error` has a `message` that names the cause"}
    app = FastAPI(title="tokenloom", docs_url=None, redoc_url=None, responses={"4XX": refusal})
    app.state.shelf, app.state.lanes = shelf, defaultdict(Lane)
    handle_errors(app)
    metrics, store = Metrics(shelf), ResponseStore(shelf.cache_ttl)
    app.include_router(reply_routes(metrics, store))
    app.include_router(response_routes(store))
    app.include_router(status_routes(shelf, metrics, store))
    app.include_router(embedding_routes(shelf.embedder))
    app.include_router(token_routes())
    app.include_router(inspector_routes(shelf))
    return app
