"""Gives a route the model that its request names, loaded, until the whole answer has been sent."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Annotated

from fastapi import Depends, Request

from tokenloom.errors import RequestError
from tokenloom.protocols.hang_up import until_hang_up
from tokenloom.service.model import Model
from tokenloom.service.service import Service
from tokenloom.service.shelf import Shelf
from tokenloom.text.prompt.builder import PromptBuilder


async def named_model(request: Request) -> Model:
    """A body names it as `model`. So may the query, which is all that a GET has."""
    name = request.query_params.get("model")
    if request.method == "POST" and await request.body():
        body = await request.json()  # FastAPI has parsed it already, and this is that result
        name = (body.get("model") if isinstance(body, dict) else None) or name
    return request.app.state.shelf.find(name)


Named = Annotated[Model, Depends(named_model)]


async def loading(request: Request, model: Named) -> AsyncIterator[Callable[[], Awaitable[Service]]]:
    """FastAPI runs a dependency even if the body is wrong. So this loads nothing until the route calls it."""
    shelf: Shelf = request.app.state.shelf
    async with AsyncExitStack() as until_answered:

        async def load() -> Service:
            taking = until_answered.enter_async_context(shelf.using(model))
            if shelf.is_ready(model):
                return await taking
            if not (service := await until_hang_up(taking, request.receive)):
                raise RequestError("The connection was closed before the model had been loaded.")
            return service

        yield load


Load = Annotated[Callable[[], Awaitable[Service]], Depends(loading)]


async def served_model(load: Load) -> Service:
    return await load()


async def prompts_of_model(request: Request, model: Named) -> PromptBuilder:
    return await request.app.state.shelf.prompts_of(model)


Served = Annotated[Service, Depends(served_model)]
Prompts = Annotated[PromptBuilder, Depends(prompts_of_model)]
