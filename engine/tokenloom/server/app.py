"""The routes. Those that tokenise are plain functions, which FastAPI runs off the event loop."""

import time
from dataclasses import asdict

from fastapi import FastAPI, Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom.server.anthropic import MessagesRequest, messages
from tokenloom.server.chat import ChatRequest, chat
from tokenloom.server.completions import CompletionRequest, complete
from tokenloom.server.errors import handle_errors
from tokenloom.server.responses import ResponsesRequest, respond
from tokenloom.server.tokens import token_routes
from tokenloom.server.wire import Json
from tokenloom.service import Service


def bodies_are_json(app: ASGIApp) -> ASGIApp:
    """`curl -d` labels its body as a form."""

    async def relabel(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            MutableHeaders(scope=scope)["content-type"] = "application/json"
        await app(scope, receive, send)

    return relabel


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="tokenloom", docs_url=None, redoc_url=None)  # those pages load from other hosts
    app.add_middleware(bodies_are_json)
    handle_errors(app)
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tokenloom",
        "max_model_len": service.context,
    }

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return card

    @app.get("/v1/stats")
    async def stats() -> Json:
        acceptance = dict(service.engine.speculator.acceptance)
        return {"acceptance": {drafter: asdict(counts) for drafter, counts in acceptance.items()}}

    @app.post("/v1/completions")
    def completions(body: CompletionRequest) -> Response:
        return complete(service, body)

    @app.post("/v1/chat/completions")
    def chat_completions(body: ChatRequest) -> Response:
        return chat(service, body)

    @app.post("/v1/responses")
    def responses(body: ResponsesRequest) -> Response:
        return respond(service, body)

    @app.post("/v1/messages")
    def anthropic_messages(body: MessagesRequest) -> Response:
        return messages(service, body)

    app.include_router(token_routes(service))
    return app
