"""The inspector's page and the routes behind its views. `trace.py` has the one that makes a reply."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from anyio import from_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from pydantic import Field
from starlette.exceptions import HTTPException

from tokenloom.cache.prefix import scope_of
from tokenloom.core.view import ScopePicture
from tokenloom.errors import GenerationError, RequestError
from tokenloom.inspector import lens, weights
from tokenloom.inspector.facts import model_json, pool_json, prompt_json
from tokenloom.inspector.limits import MOST_CHARACTERS, MOST_TERMS, require_size
from tokenloom.inspector.looks import choices_json, heads_json, neighbours_json, next_json
from tokenloom.inspector.trace import tokens_json
from tokenloom.protocols.chat import ChatPrompt
from tokenloom.protocols.lane import Lane, OffLoop
from tokenloom.protocols.served import Load, Named, Prompts, Served
from tokenloom.protocols.wire import Body, Json, Key, Many, json_response
from tokenloom.service.model import Model
from tokenloom.service.service import Service
from tokenloom.service.shelf import Shelf

T = TypeVar("T")
FOLDER = Path(__file__).with_name("page")
PAGE = {path.relative_to(FOLDER).as_posix(): path for path in FOLDER.rglob("*.*")}
POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
PAGE_HEADERS = {"content-security-policy": POLICY, "cache-control": "no-cache"}
LOOKS_KEPT = 2  # a page asks for one layer after another


class Text(Body):
    text: str


class Tokens(Body):
    tokens: Many[int]
    layer: int = Field(0, ge=0)


class Sum(Body):
    plus: Many[int]
    minus: Many[int] = Field(default_factory=list)


class Row(Body):
    matrix: int  # its place in the list of /inspect/matrices
    row: int = 0


class Measured(NamedTuple):
    result: Json
    ended: float


def inspector_routes(shelf: Shelf) -> APIRouter:
    router, slow_lane, pool_lane, roofline_lane = APIRouter(), Lane(), Lane(), Lane()
    rooflines: dict[Model, Measured] = {}
    recent: dict[tuple[Model, str, tuple[int, ...]], lens.Look] = {}

    async def in_turn(request: Request, work: Callable[..., T], *arguments: Any) -> T:
        """Slow work takes turns. What the page has cancelled by the time its turn comes is never done."""

        def unless_cancelled() -> T:
            if from_thread.run(request.is_disconnected):
                raise RequestError("The connection was closed before the work began.")
            return work(*arguments)

        return await slow_lane.run(unless_cancelled)

    def look(model: Model, service: Service, key: str, tokens: list[int]) -> lens.Look:
        require_size("The text", len(tokens), "tokens", min(lens.MOST_TOKENS, service.context), "tokens")
        service.prompts.check_ids(tokens, "tokens")
        asked = model, key, tuple(tokens)
        recent[asked] = found = recent.pop(asked, None) or lens.look(service.view.decoder, tokens)
        if len(recent) > LOOKS_KEPT:
            del recent[next(iter(recent))]
        return found

    async def show(
        request: Request, model: Model, service: Service, body: Tokens, part: Callable[[lens.Look], Json]
    ) -> Response:
        key = request.scope["api_key"]
        return await in_turn(request, lambda: json_response(part(look(model, service, key, body.tokens))))

    @router.get("/", include_in_schema=False)
    @router.get("/page/{name:path}", include_in_schema=False)
    async def page(name: str = "index.html") -> Response:
        if name not in PAGE:
            raise HTTPException(404)
        return FileResponse(PAGE[name], headers=PAGE_HEADERS)

    @router.get("/inspect/model")
    async def describe(model: Named, loading: Load, load: bool = True) -> Json:
        """The page asks all the time whether the server is there. It then passes `load=false`."""
        service = await loading() if load else shelf.loaded.get(model)
        described = model_json(service) if service else {"name": model.name}
        return described | {"models": [each.name for each in shelf.models]}

    @router.post("/inspect/tokens")
    async def tokens(body: Text, prompts: Prompts, run: OffLoop) -> Json:
        require_size("The text", len(body.text), "characters", MOST_CHARACTERS, "text", least=0)
        tokenizer = prompts.tokenizer
        return {"tokens": await run(lambda: tokens_json(tokenizer, tokenizer.encode_prompt(body.text)))}

    @router.post("/inspect/prompt")
    async def prompt(body: ChatPrompt, prompts: Prompts, run: OffLoop) -> Response:
        return await run(lambda: json_response(prompt_json(body, prompts)))

    @router.post("/inspect/neighbours")
    async def neighbours(body: Sum, service: Served, request: Request) -> Json:
        require_size("The sum", len(body.plus + body.minus), "tokens", MOST_TERMS, "plus")
        service.prompts.check_ids(body.plus + body.minus, "plus or minus")
        return await in_turn(request, neighbours_json, service, body.plus, body.minus)

    @router.post("/inspect/next")
    async def next_token(body: Tokens, model: Named, service: Served, request: Request) -> Response:
        return await show(request, model, service, body, lambda seen: next_json(seen, service))

    @router.post("/inspect/attention")
    async def attention(body: Tokens, model: Named, service: Served, request: Request) -> Response:
        if body.layer >= (layers := len(service.view.decoder.layers)):
            raise RequestError(f"layer must be under {layers}.", "layer")
        return await show(request, model, service, body, lambda seen: heads_json(seen, body.layer))

    @router.post("/inspect/experts")
    async def experts(body: Tokens, model: Named, service: Served, request: Request) -> Response:
        return await show(request, model, service, body, lambda seen: choices_json(seen, service))

    @router.get("/inspect/matrices")
    async def matrices(service: Served) -> Json:
        return {"matrices": list(map(weights.part_json, weights.rounded_parts(service.view)))}

    @router.post("/inspect/weights")
    async def row(body: Row, service: Served, request: Request) -> Json:
        return await in_turn(request, weights.row_json, service.view, body.matrix, body.row)

    @router.post("/inspect/snapshots")
    async def snapshots(body: Tokens, key: Key, service: Served, cache_salt: str = "") -> Json:
        require_size("The text", len(body.tokens), "tokens", service.context, "tokens")
        service.prompts.check_ids(body.tokens, "tokens")
        found = await pool_lane.run(service.view.snapshots_in, scope_of(key, cache_salt), body.tokens)
        return {"snapshots": [each._asdict() for each in found]}

    @router.post("/inspect/roofline")
    async def roofline(model: Named, service: Served) -> Json:
        """Those who ask while it is being measured, as a class may, all get that one measurement."""
        asked = time.monotonic()

        def measure() -> Json:
            if model not in rooflines or rooflines[model].ended < asked:
                rooflines[model] = Measured(asdict(service.measure_roofline()), time.monotonic())
            return rooflines[model].result

        return await roofline_lane.run(measure)

    @router.get("/inspect/pool")
    async def pool(key: Key, model: Named, cache_salt: str = "") -> Json:
        """The page asks for this all the time. So it neither loads a model nor keeps one loaded."""
        picture = ScopePicture("", [], [], [])
        if service := shelf.loaded.get(model):
            with suppress(GenerationError):  # it has been unloaded since
                picture = await pool_lane.run(service.view.picture, scope_of(key, cache_salt))
        return pool_json(picture)

    return router
