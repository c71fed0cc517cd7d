"""The cache of a model in which some layers don't keep every token: where it takes snapshots, and drops them.

The blocks of the layers with full attention say how far a prompt matches. The other layers can go on only
from a snapshot, so the prompt is computed from the last one before that. Snapshots are taken where prompts
are likely to depart: at a request's landmarks, at the end of its prompt and of its reply, at every INTERVAL
tokens, and wherever one has just departed. A reply may come back a little changed, so one also trails behind
its newest token, and stays behind wherever it has markup such as the end of a thought. `states.py` and
`windows.py` say what a snapshot holds.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar

from tokenloom.cache.blocks import BlockTable
from tokenloom.cache.paged import Match, PagedCache
from tokenloom.cache.prefix import shared_length
from tokenloom.cache.snapshots import BLOCK_GRACE, GRACE, Kind, Snapshot, Snapshots
from tokenloom.request import NEAR, Request

INTERVAL = 512
TRAILING = NEAR // 2  # a reply has a snapshot every so many tokens, and keeps the last two of them
FORESEEN = 8  # of the waiting prompts, so many get a snapshot where they part from one that is being read


@dataclass(slots=True)
class ResumingTable(BlockTable):
    position: int = 0  # how many tokens all of its layers have read
    points: dict[int, Kind] = field(default_factory=dict)  # where it wants snapshots, beside the intervals
    prompt_length: int = 0
    markup: frozenset[int] = frozenset()
    trailing: list[Snapshot] = field(default_factory=list)
    last: Snapshot | None = None  # the latest that it has passed
    ending: list[Snapshot] = field(default_factory=list)

    def points_up_to(self, stop: int) -> Iterator[tuple[int, Kind]]:
        for position in range(self.position + 1, stop + 1):
            if position in self.points or position % INTERVAL == 0:
                yield position, self.points.get(position, "interval")
            elif position > self.prompt_length and position % TRAILING == 0:
                yield position, "trailing"

    def point_near(self, position: int) -> int | None:
        """The last of its points that is near enough before `position` to serve for that too."""
        near = range(position, max(position - NEAR, 1) - 1, -1)
        return next((each for each in near if each in self.points), None)

    def want(self, position: int) -> int:
        """Makes sure that it has a point there or just before, and says where."""
        point = self.point_near(position) or position
        if self.points.get(point, "edge") == "edge":
            self.points[point] = "fork"
        return point


Table = TypeVar("Table", bound=ResumingTable)


class ResumingCache(PagedCache[Table], ABC):
    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self.snapshots = Snapshots(self.block_size, self._snapshot_pages())

    @abstractmethod
    def _snapshot_pages(self) -> int: ...

    @abstractmethod
    def _empty_table(self, scope: bytes) -> Table: ...

    @abstractmethod
    def _resumable(self, table: Table, tokens: list[int], limit: int) -> int:
        """The furthest position within `limit` from which the pool lets the other layers go on."""

    @abstractmethod
    def _hold(self, table: Table, tokens: list[int], position: int) -> None:
        """Keeps what that takes from being evicted until `_resume`."""

    @abstractmethod
    def _resume(self, table: Table, tokens: list[int]) -> int:
        """Fills the table to go on from as near to `table.found` as pool and disk allow, and says where."""

    @abstractmethod
    def _blocks_at_end(self, table: Table, tokens: list[int]) -> list[int]:
        """What a snapshot at `table.position` holds."""

    @abstractmethod
    def _discard(self, block: int) -> None:
        """No sequence holds it, and no snapshot needs it any more."""

    def new_table(self, request: Request) -> Table:
        table = self._empty_table(request.scope)
        table.prompt_length, table.markup = len(request.prompt), request.markup
        table.points |= request.landmarks
        end = table.prompt_length - 1  # the last token is always computed
        table.points.setdefault(end, "edge" if table.point_near(end) else "latest")
        return table

    def match(self, table: Table, tokens: list[int], usable: int) -> Match:
        match = super().match(table, tokens, usable)
        return replace(match, tokens=self._resumable(table, tokens, match.found))

    def handover(self, twin: Table, tokens: list[int], wanted: list[int], end: int) -> int:
        point = twin.want(min(shared_length(tokens, wanted), len(tokens) - 1))
        return point if point >= end else 0

    def prepare(self, table: Table, tokens: list[int], stop: int, waiting: Iterable[list[int]]) -> None:
        for other in islice(waiting, FORESEEN):
            if NEAR < (shared := min(shared_length(tokens, other), len(other) - 1)) <= stop:
                table.want(shared)

    def admit(self, table: Table, match: Match, tokens: list[int], usable: int) -> int:
        """The blocks between the snapshot and `match.found` are shared, and are rewritten as they are."""
        self._pass_through(table, tokens, match.tokens)
        self._hold(table, tokens, match.tokens)
        found = super().admit(table, match, tokens, usable)
        table.position = self._resume(table, tokens)
        self._pass_through(table, tokens, table.position)
        if found - table.position > NEAR:
            table.want(found)
        self.grow(table, len(tokens))
        return table.position

    def release(self, table: Table, tokens: list[int]) -> None:
        if self._may_keep(table) and table.position:
            if behind := self._settle_trailing(table, table.position - TRAILING):
                behind.mark("reply", table.ending)
            for snapshot in table.trailing:
                self._drop_trailing(snapshot)
            near = self._trail(table, tokens, table.position - 1)[-1:]
            is_near = any(each.kind in GRACE and table.position - each.position <= NEAR for each in near)
            blocks = self._blocks_at_end(table, tokens)
            self._take_snapshot(table, tokens, table.position, "edge" if is_near else "reply", blocks)
            self.snapshots.refresh(self._trail(table, tokens, table.position), self.pool.clock)
        super().release(table, tokens)
        table.position, table.last, table.trailing = 0, None, []

    def snapshots_in(self, scope: bytes, tokens: list[int]) -> list[Snapshot]:
        """Those that the pool has along a text. Looking doesn't count as using them."""
        return self._trail(self._empty_table(scope), tokens, len(tokens))

    def _trail(self, table: Table, tokens: list[int], limit: int) -> list[Snapshot]:
        self.full.key(table, tokens, limit // self.block_size)
        return list(self.snapshots.along(table.keys, tokens, limit))

    def _pass_through(self, table: Table, tokens: list[int], limit: int) -> None:
        """Counts the snapshots in a sequence's first tokens as used, and as being what it takes them for."""
        trail, table.ending = self._trail(table, tokens, limit), []
        former = {each for snapshot in trail for each in snapshot.overtaken()}
        self._left_behind(former - set(trail))
        for snapshot in trail:
            snapshot.mark(table.points.get(snapshot.position, "interval"), table.ending)
        self.snapshots.refresh(trail, self.pool.clock)
        table.last = trail[-1] if trail else None

    def _left_behind(self, snapshots: set[Snapshot]) -> None:
        """They ended a conversation that has gone on another way."""

    def _take_snapshots(
        self, table: Table, tokens: list[int], computed: int, blocks_at: Callable[[int], list[int]]
    ) -> None:
        """At the points that a step has passed, wherever there are blocks for one."""
        if not self._may_keep(table):
            return
        for position, kind in table.points_up_to(computed):
            if blocks := blocks_at(position):
                snapshot = self._take_snapshot(table, tokens, position, kind, blocks)
                if position > table.prompt_length:
                    table.trailing.append(snapshot)
                    if len(table.trailing) > 2:
                        self._drop_trailing(table.trailing.pop(0))
        for at in range(max(table.position + 1, table.prompt_length), min(computed + 1, len(tokens))):
            if tokens[at] in table.markup:
                self._settle_trailing(table, at - 2)  # the space before markup is often changed too

    def _settle_trailing(self, table: Table, limit: int) -> Snapshot | None:
        """Lets the last trailing snapshot within `limit` stay."""
        snapshot = next((each for each in reversed(table.trailing) if each.position <= limit), None)
        if snapshot and snapshot.kind == "trailing":
            snapshot.kind = "edge"
        return snapshot

    def _drop_trailing(self, snapshot: Snapshot) -> None:
        if snapshot.kept and snapshot.kind == "trailing":
            self._drop(snapshot)

    def _take_snapshot(
        self, table: Table, tokens: list[int], position: int, kind: Kind, blocks: list[int]
    ) -> Snapshot:
        index = (position - 1) // self.block_size
        parent, tail = self.full.key(table, tokens, index), tuple(tokens[index * self.block_size : position])
        snapshot = self.snapshots.add(Snapshot(position, parent, tail, table.scope, blocks, kind))
        if kind != "trailing":  # which must not take the place of one that is to stay
            snapshot.mark(kind, table.ending)
        is_after_last = table.last and table.last.position < position
        self.snapshots.use(snapshot, self.pool.clock, table.last if is_after_last else snapshot.previous)
        if kind != "trailing":
            table.last = snapshot
        return snapshot

    def _free_up(self, pages: int, rank: float = math.inf) -> None:
        """Evicts the lowest in rank until so many pages are free, but nothing that has `rank` or more."""
        while len(self.pool.free) < pages:
            weakest, oldest = self.snapshots.weakest(self._frees_pages), next(iter(self.full.idle), None)
            snapshot_rank = self.snapshots.rank_of(weakest) if weakest else math.inf
            if oldest is not None and self.full.idle[oldest].clock + BLOCK_GRACE < min(snapshot_rank, rank):
                self._evict_block(oldest)
            elif weakest and snapshot_rank < rank:
                self._evict_snapshot(weakest)
                self._prune(weakest)
            else:
                return

    def _frees_pages(self, snapshot: Snapshot) -> bool:
        return not all(self.pool.holders[block] for block in snapshot.blocks)

    def _evict_block(self, block: int) -> None:
        """A snapshot is of no use without the blocks that lead to it."""
        index = self.full.index
        ending_there = self.snapshots.ending_in(index.entries[block])
        self._evict(self.full, block)
        for snapshot in ending_there:
            if index.closest(snapshot.parent, snapshot.tail)[0] < len(snapshot.tail):
                self._evict_snapshot(snapshot)

    def _evict_snapshot(self, snapshot: Snapshot) -> None:
        free_before = len(self.pool.free)
        self._drop(snapshot)
        self.evictions.note("snapshot", self.pool.free[free_before:], snapshot.scope)

    def _prune(self, dropped: Snapshot) -> None:
        """Evicts the blocks that led only to this snapshot, such as those of a dropped thought."""
        index = self.full.index
        block: int | None = index.closest(dropped.parent, dropped.tail)[1]
        while block is not None and block in self.full.idle:
            entry = index.entries[block]
            if (entry.key and index.has_children(entry.key)) or self.snapshots.ending_in(entry):
                return
            self._evict(self.full, block)
            block = index.full.get(entry.parent)

    def _drop(self, snapshot: Snapshot) -> None:
        for block in self.snapshots.remove(snapshot):
            if not self.pool.holders[block]:
                self._discard(block)

    def _expire(self, before: float) -> None:
        super()._expire(before)
        while (oldest := next(iter(self.snapshots), None)) and oldest.time < before:
            self._drop(oldest)

    def _forget(self, scope: bytes) -> None:
        super()._forget(scope)
        for snapshot in [snapshot for snapshot in self.snapshots if snapshot.scope == scope]:
            self._drop(snapshot)
