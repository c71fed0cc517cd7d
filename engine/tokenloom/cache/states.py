"""The cache of a model with recurrent layers, whose snapshots are states.

A state is never changed once it is written. A step reads a sequence's state and writes a new one, with one
more after each guess and at each snapshot's point. Committing the step only picks which is the sequence's
now. So a wrong guess or a failed step has nothing to undo, and to take a snapshot or resume from one copies
nothing.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from tokenloom.cache.blocks import BlockTable
from tokenloom.cache.disk import Filed
from tokenloom.cache.pool import Group, Pages
from tokenloom.cache.prefix import Entry, tagged
from tokenloom.cache.resuming import ResumingCache, ResumingTable
from tokenloom.cache.snapshots import SPARE_GRACE, Snapshot, grace
from tokenloom.plan import Chunk

RUNNING_STATES = 2  # a running sequence has the one that it reads and the one that it writes
PRESSING_GUESSES = (
    4  # so many of a sequence's guesses may evict spare snapshots. The rest take only free pages
)
READY_STATES = 8  # about what one turn of a conversation writes
DISK_SHARE = 0.25  # of the disk cache, that one text's states may take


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


def listed(tail: Iterable[int]) -> tuple[int, ...]:
    """A state's tokens as its file lists them. Led by their count, they are never the start of another's."""
    tokens = tuple(tail)
    return len(tokens), *tokens


class StateCache(ResumingCache):
    def __init__(self, states: Group, *settings: Any) -> None:
        super().__init__(*settings)
        self._states = states

    def grow(self, table: Any, length: int) -> bool:
        # A state that others hold too stays with them, so it won't make room for the one after next.
        has_own = table.state is not None and self.pool.holders[table.state] == 1
        missing = 0 if table.next_states else RUNNING_STATES - has_own
        blocks = max(self._blocks_for(length) - len(table.blocks), 0)
        if blocks + missing * self._states.pages > self.pool.available:
            return False
        table.next_states += [self._take_state() for _ in range(missing)]
        return self._add_blocks(table, length)

    def reserve(self, table: Any, length: int, guesses: int) -> int:
        for guess in range(len(table.next_states), super().reserve(table, length, guesses) + 1):
            if not self._has_room(self.pool.clock + SPARE_GRACE if guess <= PRESSING_GUESSES else 0):
                break
            table.next_states.append(self._take_state())
        return min(guesses, table.room - length, len(table.next_states) - 1)

    def prepare(self, table: Any, tokens: list[int], stop: int, waiting: Iterable[list[int]]) -> None:
        super().prepare(table, tokens, stop, waiting)
        if not self._leaves_snapshots(table):
            return
        ranks, previous = {}, table.last.position if table.last and table.last.kept else 0
        for position, kind in table.points_up_to(stop - 1):  # the state at `stop` is written anyway
            if kind != "trailing":
                ranks[position], previous = self.pool.clock + grace(kind, position - previous), position
        for position in sorted(ranks, key=ranks.__getitem__, reverse=True):
            if self._has_room(ranks[position]):
                table.planned[position] = self._take_state()

    def advance(self, table: Any, tokens: list[int], chunk: Chunk, computed: int) -> None:
        written = {position: pages[0] for position, pages in chunk.states_after}
        self._take_snapshots(table, tokens, computed, lambda at: [written[at]] if at in written else [])
        self._switch(table, written[computed])
        table.position, table.room = computed, 0

    def release(self, table: Any, tokens: list[int]) -> None:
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

    def _empty_table(self, scope: bytes) -> ResumingTable:
        return StateTable(scope, self._first_keys(scope), pages_of=self.pool.pages_of)

    def _ready_pages(self) -> int:
        return super()._ready_pages() + READY_STATES * self._states.pages

    def _pages_for(self, length: int) -> int:
        return self._blocks_for(length) + RUNNING_STATES * self._states.pages

    def _resumable(self, table: BlockTable, tokens: list[int], limit: int) -> int:
        return max((snapshot.position for snapshot in self._trail(table, tokens, limit)), default=0)

    def _hold(self, table: StateTable, tokens: list[int], position: int) -> None:
        trail = self._trail(table, tokens, position)
        self._switch(table, trail[-1].blocks[0] if trail else None)

    def _resume(self, table: StateTable, tokens: list[int]) -> int:
        in_pool = self._resumable(table, tokens, table.found)
        self._hold(table, tokens, in_pool)
        for position, parent, tail in self._on_disk(table, tokens, in_pool, table.found):
            state = self._take_state()
            assert self.disk
            loaded = self.disk.load(
                parent, tail, len(tail) - 1, self.pool.pages_of(state), self._states.memory
            )
            if loaded:
                self._switch(table, state)
                if self._leaves_snapshots(table):
                    self._take_snapshot(table, tokens, position, "edge", [state])
            self._release_state(state)
            if loaded:
                return position
        return in_pool

    def _on_disk(
        self, table: BlockTable, tokens: list[int], after: int, limit: int
    ) -> Iterator[tuple[int, bytes, tuple[int, ...]]]:
        """The files of the states between `after` and `limit`, furthest first."""
        size = self.block_size
        for index in reversed(range(after // size, self._blocks_for(limit))) if self.disk else ():
            parent, start = tagged(self.full.key(table, tokens, index), self._states.tag), index * size
            assert self.disk
            if self.disk.has_any(parent):
                for position in range(min(start + size, limit), max(start, after), -1):
                    if self.disk.has(parent, tail := listed(tokens[start:position])) == len(tail):
                        yield position, parent, tail

    def _blocks_at_end(self, table: StateTable, tokens: list[int]) -> list[int]:
        assert table.state is not None
        return [table.state]

    def _discard(self, block: int) -> None:
        if self.disk:
            self.disk.rescue(block)
        self.pool.give_back(block)

    def _left_behind(self, snapshots: set[Snapshot]) -> None:
        for snapshot in snapshots if self.disk else ():
            assert self.disk
            self.disk.review(tagged(snapshot.parent, self._states.tag), listed(snapshot.tail), keep=False)

    def _filed(self, table: Any, tokens: list[int]) -> list[Filed]:
        """The text's best states, of those in the pool and those on disk. Its other files are removed."""
        assert self.disk
        memory, _, tag, _ = self._states
        limit = table.position if self._leaves_snapshots(table) else 0
        in_pool = {snapshot.position: snapshot for snapshot in self._trail(table, tokens, limit)}
        on_disk = {
            position: (parent, tail) for position, parent, tail in self._on_disk(table, tokens, 0, limit)
        }
        graces = {
            position: grace(
                in_pool[position].kind if position in in_pool else table.points.get(position, "edge"),
                position - before,
            )
            for before, position in pairwise([0, *sorted({*in_pool, *on_disk})])
        }
        most = max(int(DISK_SHARE * self.disk.limit) // memory.block_bytes, 2)
        best = sorted(graces, key=lambda position: (graces[position], position), reverse=True)[:most]
        for position, (parent, tail) in on_disk.items():
            self.disk.review(parent, tail, keep=position in best)
        entries = [
            Entry(listed(each.tail), each.blocks[0], tagged(each.parent, tag), None, each.scope)
            for each in (in_pool[position] for position in best if position in in_pool)
        ]
        states = [Filed(entry, self.pool.pages_of(entry.block), memory) for entry in entries]
        return super()._filed(table, tokens) + states
