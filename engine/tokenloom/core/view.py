"""All that the metrics and the inspector may know of a running engine.

Every answer is a copy or is frozen, so looking can't change a reply, and the scheduler and the pool are free
to change behind it. Any thread may ask.
"""

from copy import deepcopy
from dataclasses import astuple, dataclass, field
from operator import add
from typing import NamedTuple

from tokenloom.cache.evictions import Eviction
from tokenloom.cache.resuming import ResumingCache
from tokenloom.cache.snapshots import Kind
from tokenloom.core.step_log import Note
from tokenloom.core.thread import EngineThread
from tokenloom.decoding.speculator import Acceptance
from tokenloom.model.decoder import Decoder
from tokenloom.model.quantisation import Formats
from tokenloom_kernels.pages import PageLayout

FREE, CACHED, IN_USE, SHARED = "fcus"


@dataclass(frozen=True, slots=True)
class Counts:
    waiting: int = 0
    running: int = 0
    blocks: int = 0  # these three count pages, and in most models a block is one
    free_blocks: int = 0
    cached_blocks: int = 0  # held by no sequence, but worth keeping

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(add, astuple(self), astuple(other)))

    @property
    def blocks_in_use(self) -> int:
        return self.blocks - self.free_blocks - self.cached_blocks


@dataclass(frozen=True, slots=True)
class Totals:
    """Counts since the start. Those of several engines can be added."""

    preemptions: int = 0
    acceptance: dict[str, Acceptance] = field(default_factory=dict)  # by drafter

    def __add__(self, other: "Totals") -> "Totals":
        both = {}
        for name in self.acceptance | other.acceptance:
            ours, theirs = (each.acceptance.get(name, Acceptance()) for each in (self, other))
            both[name] = Acceptance(
                list(map(add, ours.drafted, theirs.drafted)), list(map(add, ours.accepted, theirs.accepted))
            )
        return Totals(self.preemptions + other.preemptions, both)


@dataclass(frozen=True, slots=True)
class ScopePicture:
    """What one scope has in the engine. Another scope's blocks look free, and its chunks are left out."""

    block_states: str  # a letter for each page of the pool
    recent_steps: list[list[Note]]
    evictions: list[Eviction]
    snapshot_pages: list[int]


class SnapshotPlace(NamedTuple):
    position: int  # how many tokens it comes after
    kind: Kind


class EngineView:
    def __init__(self, thread: EngineThread) -> None:
        self._thread = thread

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped for good, if it has."""
        return self._thread.failure

    @property
    def decoder(self) -> Decoder:
        return self._thread.engine.runner.decoder

    @property
    def layout(self) -> PageLayout:
        return self._thread.engine.runner.layout

    @property
    def formats(self) -> Formats:
        """Each part of them can be read from the model's files again, unless `files_have_changed`."""
        return self._thread.engine.formats

    @property
    def guesses(self) -> bool:
        return bool(self._thread.engine.speculator.drafters)

    def files_have_changed(self) -> bool:
        return not all(file.is_unchanged() for file in self._thread.engine.weights.files)

    def counts(self) -> Counts:
        """Doesn't wait for a step to end, so that a hung engine can still be watched."""
        scheduler = self._thread.engine.scheduler
        pool = scheduler.cache.pool
        free = len(pool.free)
        return Counts(
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            blocks=pool.size,
            free_blocks=free,
            cached_blocks=pool.available - free,
        )

    def totals(self) -> Totals:
        engine = self._thread.engine
        return Totals(engine.scheduler.preemptions, deepcopy(dict(engine.speculator.acceptance)))

    def picture(self, scope: bytes) -> ScopePicture:
        """Waits for the gap between two steps, when everything agrees."""
        return self._thread.call(lambda: self._picture(scope))

    def snapshots_in(self, scope: bytes, tokens: list[int]) -> list[SnapshotPlace]:
        """Those that the pool has along a text. Only a model with states or windows takes any."""
        cache = self._thread.engine.scheduler.cache
        if not isinstance(cache, ResumingCache):
            return []
        return self._thread.call(
            lambda: [SnapshotPlace(each.position, each.kind) for each in cache.snapshots_in(scope, tokens)]
        )

    def _picture(self, scope: bytes) -> ScopePicture:
        engine = self._thread.engine
        cache = engine.scheduler.cache
        blocks = cache.cached_blocks(scope)
        for sequence in engine.scheduler.running.values():
            if sequence.request.scope == scope:
                blocks += sequence.table.held()
        states = [FREE] * cache.pool.size
        for block in blocks:
            for page in cache.pool.pages_of(block):
                states[page] = {0: CACHED, 1: IN_USE}.get(cache.pool.holders[block], SHARED)
        snapshots = cache.snapshots if isinstance(cache, ResumingCache) else ()
        in_snapshots = {block for each in snapshots if each.scope == scope for block in each.blocks}
        return ScopePicture(
            block_states="".join(states),
            recent_steps=engine.step_log.look(scope),
            evictions=cache.evictions.recent(scope),
            snapshot_pages=[page for block in in_snapshots for page in cache.pool.pages_of(block)],
        )
