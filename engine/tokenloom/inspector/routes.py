"""The inspector's page and the routes behind its views. `trace.py` has the one that makes a reply."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from pydantic import Field
from starlette.exceptions import HTTPException

from tokenloom.cache.prefix import scope_of
from tokenloom.core.view import ScopePicture
from tokenloom.errors import GenerationError, RequestError
from tokenloom.inspector import lens
from tokenloom.inspector.trace import chunk_json, tokens_json
from tokenloom.protocols.chat import ChatPrompt
from tokenloom.protocols.lane import Lane, OffLoop
from tokenloom.protocols.served import Named, Prompts, Served
from tokenloom.protocols.wire import Body, Json, Key, Many, json_response
from tokenloom.service.model import Model
from tokenloom.service.service import Service
from tokenloom.service.shelf import Shelf
from tokenloom.text.prompt.builder import PromptBuilder
from tokenloom.text.prompt.edges import message_spans
from tokenloom.text.tokenizer import Tokenizer
from tokenloom_kernels.operands import BLOCK_SIZE

PAGE = {path.name: path for path in Path(__file__).with_name("page").iterdir()}
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "cache-control": "no-cache",
}
NAMED_CANDIDATES, NEIGHBOURS, STEPS_SHOWN, LOOKS_KEPT = 12, 10, 16, 2
Ids = Annotated[list[int], Field(max_length=8)]


class Text(Body):
    text: str = Field(max_length=10_000)


class Tokens(Body):
    tokens: Many[int]
    layer: int = Field(0, ge=0)


class Sum(Body):
    plus: Ids = Field(min_length=1)
    minus: Ids = Field(default_factory=list)


def next_tokens(seen: lens.Look, tokenizer: Tokenizer) -> Response:
    """Every logit is sent, in order, so that the page can reshape the whole distribution."""
    ranked, guesses = seen.logits[-1].sort(descending=True), seen.logits.softmax(dim=1).max(dim=1)
    return json_response(
        {
            "logits": (ranked.values - ranked.values[0]).double().round(decimals=4).tolist(),
            "candidates": tokens_json(tokenizer, ranked.indices[:NAMED_CANDIDATES].tolist()),
            "layer_guesses": tokens_json(tokenizer, guesses.indices.tolist()),
            "layer_chances": guesses.values.tolist(),
        }
    )


def heads_of(seen: lens.Look, layer: int) -> Response:
    return json_response({"heads": seen.attention[layer].double().round(decimals=4).tolist()})


def parts_of_prompt(body: ChatPrompt, prompts: PromptBuilder) -> Response:
    tokenizer = prompts.tokenizer
    conversation = body.conversation()
    whole, bare = prompts.build(conversation), prompts.build(replace(conversation, tools=()))
    system = message_spans(bare, tokenizer)[0].stop if conversation.messages[0].role == "system" else 0
    parts = {
        "system": system,
        "tools": len(whole.tokens) - len(bare.tokens),
        "history": len(bare.tokens) - system,
    }
    return json_response({"tokens": tokens_json(tokenizer, whole.tokens[: prompts.context]), "parts": parts})


def inspector_routes(shelf: Shelf) -> APIRouter:
    router, lens_lane, pool_lane = APIRouter(), Lane(), Lane()
    recent: dict[
        tuple[Model, str, tuple[int, ...]], lens.Look
    ] = {}  # a page asks for one layer after another

    def look(model: Model, service: Service, key: str, tokens: list[int]) -> lens.Look:
        most = min(lens.MOST_TOKENS, service.context)
        if not 0 < len(tokens) <= most:
            raise RequestError(
                f"This view takes 1 to {most} tokens, not {len(tokens)}. Change the text.", "tokens"
            )
        service.prompts.check_ids(tokens, "tokens")
        asked = model, key, tuple(tokens)
        recent[asked] = found = recent.pop(asked, None) or lens.look(service.view.decoder, tokens)
        if len(recent) > LOOKS_KEPT:
            del recent[next(iter(recent))]
        return found

    @router.get("/", include_in_schema=False)
    @router.get("/page/{name}", include_in_schema=False)
    async def page(name: str = "index.html") -> Response:
        if name not in PAGE:
            raise HTTPException(404)
        return FileResponse(PAGE[name], headers=PAGE_HEADERS)

    @router.get("/inspect/model")
    async def describe(service: Served) -> Json:
        return {
            "name": service.name,
            "context": service.context,
            "layers": len(service.view.decoder.layers),
            "most_tokens": lens.MOST_TOKENS,
            "models": [model.name for model in shelf.models],
        }

    @router.post("/inspect/tokens")
    async def tokens(body: Text, prompts: Prompts, run: OffLoop) -> Json:
        tokenizer = prompts.tokenizer
        return {"tokens": await run(lambda: tokens_json(tokenizer, tokenizer.encode_prompt(body.text)))}

    @router.post("/inspect/prompt")
    async def prompt(body: ChatPrompt, prompts: Prompts, run: OffLoop) -> Response:
        return await run(parts_of_prompt, body, prompts)

    @router.post("/inspect/neighbours")
    async def neighbours(body: Sum, service: Served) -> Json:
        service.prompts.check_ids(body.plus + body.minus, "plus or minus")
        cosines = await lens_lane.run(lens.similarities, service.view.decoder, body.plus, body.minus)
        cosines[body.plus + body.minus] = -1
        best, tokenizer = cosines.topk(NEIGHBOURS), service.prompts.tokenizer
        return {"tokens": tokens_json(tokenizer, best.indices.tolist()), "cosines": best.values.tolist()}

    @router.post("/inspect/next")
    async def next_token(body: Tokens, key: Key, model: Named, service: Served) -> Response:
        seen = await lens_lane.run(look, model, service, key, body.tokens)
        return await lens_lane.run(next_tokens, seen, service.prompts.tokenizer)

    @router.post("/inspect/attention")
    async def attention(body: Tokens, key: Key, model: Named, service: Served) -> Response:
        if body.layer >= (layers := len(service.view.decoder.layers)):
            raise RequestError(f"layer must be under {layers}.", "layer")
        seen = await lens_lane.run(look, model, service, key, body.tokens)
        return await lens_lane.run(heads_of, seen, body.layer)

    @router.post("/inspect/roofline")
    async def roofline(service: Served) -> Json:
        return asdict(await lens_lane.run(service.measure_roofline))

    @router.get("/inspect/pool")
    async def pool(key: Key, model: Named, cache_salt: str = "") -> Json:
        """The page asks for this all the time. So it neither loads a model nor keeps one loaded."""
        picture = ScopePicture("", [])
        if service := shelf.loaded.get(model):
            with suppress(GenerationError):  # it has been unloaded since
                picture = await pool_lane.run(service.view.picture, scope_of(key, cache_salt))
        batches = [
            [chunk_json(note.record) | {"request": note.request_number} for note in step]
            for step in picture.recent_steps
        ]
        return {"blocks": picture.block_states, "block_size": BLOCK_SIZE, "batches": batches[-STEPS_SHOWN:]}

    return router
