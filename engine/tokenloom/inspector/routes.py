"""The inspector's page and the routes behind its views. `trace.py` has the one that makes a reply."""

import threading
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from pydantic import Field
from starlette.exceptions import HTTPException

from tokenloom.cache.prefix import scope_of
from tokenloom.core.view import EngineView
from tokenloom.errors import RequestError
from tokenloom.inspector import lens
from tokenloom.inspector.trace import chunk_json, tokens_json
from tokenloom.protocols.chat import ChatPrompt
from tokenloom.protocols.wire import Body, Json, Key, Many, json_response
from tokenloom.text.prompt.builder import PromptBuilder
from tokenloom.text.prompt.edges import message_spans
from tokenloom_kernels.operands import BLOCK_SIZE

PAGE = {path.name: path for path in Path(__file__).with_name("page").iterdir()}
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "cache-control": "no-cache",
}
NAMED_CANDIDATES, NEIGHBOURS, STEPS_SHOWN = 12, 10, 16
Ids = Annotated[list[int], Field(max_length=8)]


class Text(Body):
    text: str = Field(max_length=10_000)


class Tokens(Body):
    tokens: Many[int]
    layer: int = Field(0, ge=0)


class Sum(Body):
    plus: Ids = Field(min_length=1)
    minus: Ids = Field(default_factory=list)


def inspector_routes(model_name: str, prompts: PromptBuilder, view: EngineView) -> APIRouter:
    router, tokenizer, one_at_a_time = APIRouter(), prompts.tokenizer, threading.Lock()
    layers = len(view.decoder.layers)
    remembered = lru_cache(2)(lambda key, tokens: lens.look(view.decoder, list(tokens)))

    def look(key: str, tokens: list[int]) -> lens.Look:
        most = min(lens.MOST_TOKENS, prompts.context)
        if not 0 < len(tokens) <= most:
            raise RequestError(
                f"This view takes 1 to {most} tokens, not {len(tokens)}. Change the text.", "tokens"
            )
        prompts.check_ids(tokens, "tokens")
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
            "name": model_name,
            "context": prompts.context,
            "layers": layers,
            "most_tokens": lens.MOST_TOKENS,
        }

    @router.post("/inspect/tokens")
    def tokens(body: Text) -> Json:
        return {"tokens": tokens_json(tokenizer, tokenizer.encode_prompt(body.text))}

    @router.post("/inspect/prompt")
    def prompt(body: ChatPrompt) -> Response:
        conversation = body.conversation()
        whole, bare = prompts.build(conversation), prompts.build(replace(conversation, tools=()))
        system = message_spans(bare, tokenizer)[0].stop if conversation.messages[0].role == "system" else 0
        parts = {
            "system": system,
            "tools": len(whole.tokens) - len(bare.tokens),
            "history": len(bare.tokens) - system,
        }
        return json_response(
            {"tokens": tokens_json(tokenizer, whole.tokens[: prompts.context]), "parts": parts}
        )

    @router.post("/inspect/neighbours")
    def neighbours(body: Sum) -> Json:
        prompts.check_ids(body.plus + body.minus, "plus or minus")
        with one_at_a_time:
            cosines = lens.similarities(view.decoder, body.plus, body.minus)
        cosines[body.plus + body.minus] = -1
        best = cosines.topk(NEIGHBOURS)
        return {"tokens": tokens_json(tokenizer, best.indices.tolist()), "cosines": best.values.tolist()}

    @router.post("/inspect/next")
    def next_token(body: Tokens, key: Key) -> Response:
        """Every logit is sent, in order, so that the page can reshape the whole distribution."""
        logits = look(key, body.tokens).logits
        ranked, guesses = logits[-1].sort(descending=True), logits.softmax(dim=1).max(dim=1)
        return json_response(
            {
                "logits": (ranked.values - ranked.values[0]).double().round(decimals=4).tolist(),
                "candidates": tokens_json(tokenizer, ranked.indices[:NAMED_CANDIDATES].tolist()),
                "layer_guesses": tokens_json(tokenizer, guesses.indices.tolist()),
                "layer_chances": guesses.values.tolist(),
            }
        )

    @router.post("/inspect/attention")
    def attention(body: Tokens, key: Key) -> Response:
        if body.layer >= layers:
            raise RequestError(f"layer must be under {layers}.", "layer")
        return json_response(
            {"heads": look(key, body.tokens).attention[body.layer].double().round(decimals=4).tolist()}
        )

    @router.get("/inspect/pool")
    def pool(key: Key, cache_salt: str = "") -> Json:
        picture = view.picture(scope_of(key, cache_salt))
        numbers: dict[int, int] = {}  # for the requests, afresh: gaps in their ids would count other scopes'
        batches: list[list[Json]] = []
        for step in picture.recent_steps:
            batches.append([])
            for record in step:
                number = numbers.setdefault(record.result.chunk.request_id, len(numbers))
                batches[-1].append(chunk_json(record) | {"request": number})
        return {"blocks": picture.block_states, "block_size": BLOCK_SIZE, "batches": batches[-STEPS_SHOWN:]}

    return router
