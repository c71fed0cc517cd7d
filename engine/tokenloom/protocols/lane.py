"""A thread for one kind of slow work.

FastAPI runs every plain route on one pool of forty threads. Work that queues, as embeddings do, would fill
that pool, and chat would wait behind it. In a lane it waits on the event loop, and holds no thread.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_thread

T = TypeVar("T")


class Lane:
    def __init__(self) -> None:
        self._one_at_a_time = CapacityLimiter(1)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await to_thread.run_sync(partial(work, *arguments), limiter=self._one_at_a_time)
