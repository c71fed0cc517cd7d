"""A thread for each kind of slow work.

FastAPI runs every plain route on one pool of forty threads. Work that queues, as embeddings do, would fill
that pool, and chat would wait behind it. In a lane it waits on the event loop, and holds no thread.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi import Depends, Request

T = TypeVar("T")
SHORT_BODY = 16_384  # bytes


class Lane:
    def __init__(self) -> None:
        self._one_at_a_time = CapacityLimiter(1)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await to_thread.run_sync(partial(work, *arguments), limiter=self._one_at_a_time)


async def runner_for(request: Request) -> Callable[..., Awaitable[Any]]:
    """Tokenising takes time, and hundreds of bytes for each byte of a text. So long bodies take turns.

    Each doubling of the length has its own lane, so that none waits for a much longer one.
    """
    length = len(await request.body())
    return request.app.state.lanes[length.bit_length()].run if length > SHORT_BODY else to_thread.run_sync


OffLoop = Annotated[Callable[..., Awaitable[Any]], Depends(runner_for)]
