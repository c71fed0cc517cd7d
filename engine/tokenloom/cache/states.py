"""The cache of a model with recurrent layers, whose snapshots are states.

A state is never changed once it is written. A step reads a sequence's state and writes a new one, with one
more after each guess and at each snapshot's point. Committing the step only picks which is the sequence's
now. So a wrong guess or a failed step has nothing to undo, and to take a snapshot or resume from one copies
nothing.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenloom.cache.disk import Filed
from tokenloom.cache.pool import Group, Pages
from tokenloom.cache.resuming import ResumingCache, ResumingTable
from tokenloom.cache.snapshots import Snapshot
from tokenloom.cache.state_files import StateFiles
from tokenloom.plan import Chunk

RUNNING_STATES = 2  # a running sequence has the one that it reads and the one that it writes
PRESSING_GUESSES = 4  # of a sequence, may evict spare snapshots. Further guesses take only free pages
READY_STATES = 8  # about what one turn of a conversation writes


@dataclass(slots=True, kw_only=True)
class StateTable(ResumingTable):
    pages_of: Callable[[int], Pages]
    state: int | None = None  # after `position` tokens. The empty text needs none
    next_states: list[int] = field(default_factory=list)  # for the end of the next chunk, and for its guesses
    planned: dict[int, int] = field(default_factory=dict)  # for snapshots within that chunk, by position

    def states(self) -> list[int]:
        return [*([] if self.state is None else [self.state]), *self.next_states, *self.planned.values()]

    def held(self) -> Iterable[int]:
        return [*self.blocks, *self.states()]

    def place(self, chunk: Chunk) -> Chunk:
        ends = zip(range(chunk.stop - len(chunk.guesses), chunk.stop + 1), self.next_states, strict=False)
        written = [*self.planned.items(), *ends]
        return chunk._replace(
            state=() if self.state is None else self.pages_of(self.state),
            states_after=tuple((position, self.pages_of(state)) for position, state in written),
        )


class StateCache(ResumingCache[StateTable]):
    def __init__(self, states: Group, *settings: Any) -> None:
        self._states = states
        super().__init__(*settings)
        self._memory = states.memory
        self._files = StateFiles(self.disk, states, self.pool, self.block_size) if self.disk else None

    def grow(self, table: StateTable, length: int) -> bool:
        # A state that others hold too stays with them, so it won't make room for the one after next.
        has_own = table.state is not None and self.pool.holders[table.state] == 1
        missing = 0 if table.next_states else RUNNING_STATES - has_own
        blocks = max(self._blocks_for(length) - len(table.blocks), 0)
        if blocks + missing * self._states.pages > self.pool.available:
            return False
        table.next_states += [self._take_state() for _ in range(missing)]
        return self._add_blocks(table, length)

    def reserve(self, table: StateTable, length: int, guesses: int) -> int:
        above_spares = self.snapshots.rank("recent", 1, self.pool.clock)
        for guess in range(len(table.next_states), super().reserve(table, length, guesses) + 1):
            if not self._has_room(above_spares if guess <= PRESSING_GUESSES else 0):
                break
            table.next_states.append(self._take_state())
        return min(guesses, table.room - length, len(table.next_states) - 1)

    def prepare(self, table: StateTable, tokens: list[int], stop: int, waiting: Iterable[list[int]]) -> None:
        super().prepare(table, tokens, stop, waiting)
        if not self._may_keep(table):
            return
        ranks, previous = {}, table.last.position if table.last and table.last.kept else 0
        for position, kind in table.points_up_to(stop - 1):  # the state at `stop` is written anyway
            if kind != "trailing":
                ranks[position] = self.snapshots.rank(kind, position - previous, self.pool.clock)
                previous = position
        for position in sorted(ranks, key=ranks.__getitem__, reverse=True):
            if self._has_room(ranks[position]):
                table.planned[position] = self._take_state()

    def advance(self, table: StateTable, tokens: list[int], chunk: Chunk, computed: int) -> None:
        written = {position: pages[0] for position, pages in chunk.states_after}
        self._take_snapshots(table, tokens, computed, lambda at: [written[at]] if at in written else [])
        self._switch(table, written[computed])
        table.position, table.room = computed, 0

    def release(self, table: StateTable, tokens: list[int]) -> None:
        super().release(table, tokens)
        self._switch(table, None)

    def cached_blocks(self, scope: bytes) -> list[int]:
        states = [snapshot.blocks[0] for snapshot in self.snapshots if snapshot.scope == scope]
        return super().cached_blocks(scope) + states

    def _switch(self, table: StateTable, state: int | None) -> None:
        """Makes `state` the sequence's own, and lets go of all the others that it has."""
        if state is not None:
            self.pool.share(state)
        for other in table.states():
            self._release_state(other)
        table.state, table.next_states, table.planned = state, [], {}

    def _release_state(self, state: int) -> None:
        if self.pool.release(state) and not self.snapshots.need(state):
            self._discard(state)

    def _has_room(self, rank: float) -> bool:
        """For one more state, once what ranks below it has made way."""
        if self.pool.available >= self._states.pages:
            self._free_up(self._states.pages, rank)
        return len(self.pool.free) >= self._states.pages

    def _take_state(self) -> int:
        self._free_up(self._states.pages)
        return self.pool.take(self._states.pages)

    def _empty_table(self, scope: bytes) -> StateTable:
        return StateTable(scope, self._first_keys(scope), pages_of=self.pool.pages_of)

    def _snapshot_pages(self) -> int:
        return self._states.pages

    def _ready_pages(self) -> int:
        return super()._ready_pages() + READY_STATES * self._states.pages

    def _pages_for(self, length: int) -> int:
        return self._blocks_for(length) + RUNNING_STATES * self._states.pages

    def _resumable(self, table: StateTable, tokens: list[int], limit: int) -> int:
        return max((snapshot.position for snapshot in self._trail(table, tokens, limit)), default=0)

    def _hold(self, table: StateTable, tokens: list[int], position: int) -> None:
        trail = self._trail(table, tokens, position)
        self._switch(table, trail[-1].blocks[0] if trail else None)

    def _resume(self, table: StateTable, tokens: list[int]) -> int:
        in_pool = self._resumable(table, tokens, table.found)
        self._hold(table, tokens, in_pool)
        if not self._files:
            return in_pool
        for position, listing in self._files.along(table.keys, tokens, in_pool, table.found):
            state = self._take_state()
            if loaded := self._files.load(listing, state):
                self._switch(table, state)
                if self._may_keep(table):
                    self._take_snapshot(table, tokens, position, "edge", [state])
            self._release_state(state)
            if loaded:
                return position
        return in_pool

    def _blocks_at_end(self, table: StateTable, tokens: list[int]) -> list[int]:
        assert table.state is not None
        return [table.state]

    def _discard(self, block: int) -> None:
        if self.disk:
            self.disk.rescue(block, self._memory)
        self.pool.give_back(block)

    def _left_behind(self, snapshots: set[Snapshot]) -> None:
        if self._files:
            for snapshot in snapshots:
                self._files.remove(snapshot)

    def _filed(self, table: StateTable, tokens: list[int]) -> list[Filed]:
        blocks = super()._filed(table, tokens)
        if not (self._files and self._may_keep(table)):
            return blocks
        trail = self._trail(table, tokens, table.position)
        on_disk = dict(self._files.along(table.keys, tokens, 0, table.position))
        return blocks + self._files.choose(trail, on_disk, table.points)
