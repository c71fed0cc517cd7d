"""The inspector's page, and the routes behind its views of the model. `story.py` has those of the engine."""

import threading
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from pydantic import Field
from starlette.exceptions import HTTPException

from tokenloom.errors import RequestError
from tokenloom.model import lens
from tokenloom.server.chat import ChatPrompt
from tokenloom.server.guard import Key
from tokenloom.server.story import pieces
from tokenloom.server.wire import Body, Json, Many, json_response
from tokenloom.service import Service
from tokenloom.text.account import message_ends

PAGE = {path.name: path for path in Path(__file__).with_name("page").iterdir()}
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "cache-control": "no-cache",
}
NAMED_CANDIDATES, NEIGHBOURS = 12, 10
Ids = Annotated[list[int], Field(max_length=8)]


class Text(Body):
    text: str = Field(max_length=10_000)


class Tokens(Body):
    tokens: Many[int]
    layer: int = Field(0, ge=0)


class Sum(Body):
    plus: Ids = Field(min_length=1)
    minus: Ids = Field(default_factory=list)


def inspector_routes(service: Service) -> APIRouter:
    router, decoder, one_at_a_time = APIRouter(), service.engine.runner.decoder, threading.Lock()
    remembered = lru_cache(2)(lambda key, tokens: lens.look(decoder, list(tokens)))

    def look(key: str, tokens: list[int]) -> lens.Look:
        most = min(lens.MOST_TOKENS, service.context)
        if not 0 < len(tokens) <= most:
            raise RequestError(
                f"This view takes 1 to {most} tokens, not {len(tokens)}. Change the text.", "tokens"
            )
        service.check_ids(tokens, "tokens")
        with one_at_a_time:
            return remembered(key, tuple(tokens))

    @router.get("/", include_in_schema=False)
    @router.get("/page/{name}", include_in_schema=False)
    async def page(name: str = "index.html") -> Response:
        if name not in PAGE:
            raise HTTPException(404)
        return FileResponse(PAGE[name], headers=PAGE_HEADERS)

    @router.get("/inspect/model")
    async def model() -> Json:
        return {
            "name": service.name,
            "context": service.context,
            "layers": decoder.spec.layers,
            "most_tokens": lens.MOST_TOKENS,
        }

    @router.post("/inspect/tokens")
    def tokens(body: Text) -> Json:
        return {"tokens": pieces(service, service.tokenizer.encode_prompt(body.text))}

    @router.post("/inspect/prompt")
    def prompt(body: ChatPrompt) -> Response:
        conversation = body.conversation()
        whole, bare = service.chat_prompt(conversation), service.chat_prompt(replace(conversation, tools=()))
        system = message_ends(bare, service.tokenizer)[0] if conversation.messages[0].role == "system" else 0
        parts = {
            "system": system,
            "tools": len(whole.tokens) - len(bare.tokens),
            "history": len(bare.tokens) - system,
        }
        return json_response({"tokens": pieces(service, whole.tokens[: service.context]), "parts": parts})

    @router.post("/inspect/neighbours")
    def neighbours(body: Sum) -> Json:
        service.check_ids(body.plus + body.minus, "plus or minus")
        with one_at_a_time:
            cosines = lens.similarities(decoder, body.plus, body.minus)
        cosines[body.plus + body.minus] = -1
        best = cosines.topk(NEIGHBOURS)
        return {"tokens": pieces(service, best.indices.tolist()), "cosines": best.values.tolist()}

    @router.post("/inspect/next")
    def next_token(body: Tokens, key: Key) -> Response:
        """Every logit is sent, in order, so that the page can reshape the whole distribution."""
        logits = look(key, body.tokens).logits
        ranked, guesses = logits[-1].sort(descending=True), logits.softmax(dim=1).max(dim=1)
        return json_response(
            {
                "logits": (ranked.values - ranked.values[0]).double().round(decimals=4).tolist(),
                "candidates": pieces(service, ranked.indices[:NAMED_CANDIDATES].tolist()),
                "layer_guesses": pieces(service, guesses.indices.tolist()),
                "layer_chances": guesses.values.tolist(),
            }
        )

    @router.post("/inspect/attention")
    def attention(body: Tokens, key: Key) -> Response:
        if body.layer >= decoder.spec.layers:
            raise RequestError(f"layer must be under {decoder.spec.layers}.", "layer")
        return json_response(
            {"heads": look(key, body.tokens).attention[body.layer].double().round(decimals=4).tolist()}
        )

    return router
