"""Notes what each step did, but only for a request that asked, or while somebody is looking."""

import time
from collections import deque
from itertools import count, islice
from weakref import WeakKeyDictionary

from tokenloom.cache.paged import PagedCache
from tokenloom.plan import Pick, Request, Step, StepPlan

LOOK_SECONDS = 3  # how long one look keeps the notes coming
STEPS_KEPT = 1024


class Watch:
    def __init__(self) -> None:
        self._number, self._until = 0, 0.0
        self._recent: deque[tuple[bytes, int, Step]] = deque(maxlen=STEPS_KEPT)
        self._names: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._serials = count()

    def saw(self, plan: StepPlan, picks: list[Pick], began: float) -> None:
        """A step that has run and is yet to be committed."""
        now, rows = time.perf_counter(), iter(picks)
        self._number += 1
        if now > self._until and all(chunk.request.steps is None for chunk in plan.chunks):
            return
        for chunk in plan.chunks:
            request, own = chunk.request, tuple(islice(rows, chunk.outputs))
            step = Step(
                self._number,
                now - began,
                chunk.start,
                chunk.stop,
                tuple(chunk.blocks),
                chunk.decoding,
                chunk.guesses,
                chunk.drafter,
                own,
            )
            if request.steps is not None:
                request.steps.append(step)
            if now <= self._until:
                self._recent.append(
                    (request.scope, self._names.setdefault(request, next(self._serials)), step)
                )

    def look(self, scope: bytes) -> list[list[tuple[int, Step]]]:
        """The scope's share of each recent step. Its requests are numbered afresh, to hide the others'."""
        self._until = time.perf_counter() + LOOK_SECONDS
        names: dict[int, int] = {}
        steps: dict[int, list[tuple[int, Step]]] = {}
        for owner, name, step in self._recent:
            if owner == scope:
                steps.setdefault(step.number, []).append((names.setdefault(name, len(names)), step))
        return list(steps.values())


def block_states(cache: PagedCache, held: list[int], scope: bytes) -> str:
    """A letter a block: in Use, Shared, Cached or Free. Another scope's block looks free."""
    states = ["f"] * cache.pool.size
    for block in (*held, *(block for block, entry in cache.index.entries.items() if entry.scope == scope)):
        states[block] = "cus"[min(cache.pool.users[block], 2)]
    return "".join(states)
