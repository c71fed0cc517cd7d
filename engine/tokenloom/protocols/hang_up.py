"""Stops the work for a client that has gone."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.types import Receive

T = TypeVar("T")


async def until_hang_up(work: Coroutine[Any, Any, T], receive: Receive) -> T | None:
    """The work's result, or None if the client closed its connection first, or stopped reading."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else watching.result()
    except TimeoutError:  # the server closes a connection whose reply is left unfinished
        return None
    finally:
        working.cancel()
        watching.cancel()
