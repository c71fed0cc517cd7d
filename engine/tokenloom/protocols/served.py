"""Gives a route the model that its request names, loaded, until the whole answer has been sent."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request

from tokenloom.service.service import Service
from tokenloom.service.shelf import Model


async def named_model(request: Request) -> Model:
    """A body names it as `model`. So may the query, which is all that a GET has."""
    name = request.query_params.get("model")
    if request.method == "POST" and await request.body():
        body = await request.json()  # FastAPI has parsed it already, and this is that result
        name = (body.get("model") if isinstance(body, dict) else None) or name
    return request.app.state.shelf.find(name)


Named = Annotated[Model, Depends(named_model)]


async def served_model(request: Request, model: Named) -> AsyncIterator[Service]:
    async with request.app.state.shelf.using(model) as service:
        yield service


Served = Annotated[Service, Depends(served_model)]
