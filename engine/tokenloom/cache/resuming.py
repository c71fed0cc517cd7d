"""The cache of a model in which some layers don't keep every token: where it takes snapshots, and drops them.

The blocks of the layers with full attention say how far a prompt matches. The other layers can go on only
from a snapshot, so the prompt is computed from the last one before that. Snapshots are taken where prompts
are likely to depart: at a request's landmarks, at the end of its prompt and of its reply, at every INTERVAL
tokens, and wherever one has just departed. `states.py` and `windows.py` say what a snapshot holds.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from tokenloom.cache.blocks import BlockTable
from tokenloom.cache.paged import Match, PagedCache
from tokenloom.cache.prefix import shared_length
from tokenloom.cache.snapshots import BLOCK_GRACE, Kind, Snapshot, Snapshots
from tokenloom.request import NEAR, Landmark

INTERVAL = 512
FORESEEN = 8  # of the waiting prompts, so many get a snapshot where they part from one that is being read


@dataclass(slots=True)
class ResumingTable(BlockTable):
    position: int = 0  # how many tokens all of its layers have read
    points: dict[int, Kind] = field(default_factory=dict)  # where it wants snapshots, beside the intervals
    last: Snapshot | None = None  # the latest that it has passed
    ending: list[Snapshot] = field(default_factory=list)

    def points_up_to(self, stop: int) -> Iterator[tuple[int, Kind]]:
        for position in range(self.position + 1, stop + 1):
            if position in self.points or position % INTERVAL == 0:
                yield position, self.points.get(position, "interval")

    def point_near(self, position: int) -> int | None:
        """The last of its points that is near enough before `position` to serve for that too."""
        near = range(position, max(position - NEAR, 1) - 1, -1)
        return next((each for each in near if each in self.points), None)

    def want(self, position: int) -> int:
        """Makes sure that it has a point there or just before, and says where."""
        if (near := self.point_near(position)) is None:
            self.points[position] = "edge"
        return near or position


class ResumingCache(PagedCache, ABC):
    """Its methods take only the tables that its `new_table` has made."""

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self.snapshots = Snapshots(self.block_size)

    @abstractmethod
    def _empty_table(self, scope: bytes) -> ResumingTable: ...

    @abstractmethod
    def _resumable(self, table: Any, tokens: list[int], limit: int) -> int:
        """The furthest position within `limit` from which the pool lets the other layers go on."""

    @abstractmethod
    def _hold(self, table: Any, tokens: list[int], position: int) -> None:
        """Keeps what that takes from being evicted until `_resume`."""

    @abstractmethod
    def _resume(self, table: Any, tokens: list[int]) -> int:
        """Fills the table to go on from as near to `table.found` as pool and disk allow, and says where."""

    @abstractmethod
    def _blocks_at_end(self, table: Any, tokens: list[int]) -> list[int]:
        """What a snapshot at `table.position` holds."""

    @abstractmethod
    def _discard(self, block: int) -> None:
        """No sequence holds it, and no snapshot needs it any more."""

    def new_table(self, scope: bytes, prompt_length: int, landmarks: Mapping[int, Landmark]) -> BlockTable:
        table, end = self._empty_table(scope), prompt_length - 1  # the last token is always computed
        table.points |= landmarks
        table.points.setdefault(end, "edge" if table.point_near(end) else "latest")
        return table

    def match(self, table: BlockTable, tokens: list[int], usable: int) -> Match:
        match = super().match(table, tokens, usable)
        return replace(match, tokens=self._resumable(table, tokens, match.found))

    def handover(self, twin: Any, tokens: list[int], wanted: list[int], end: int) -> int:
        point = twin.want(min(shared_length(tokens, wanted), len(tokens) - 1))
        return point if point >= end else 0

    def prepare(self, table: Any, tokens: list[int], stop: int, waiting: Iterable[list[int]]) -> None:
        for other in islice(waiting, FORESEEN):
            if NEAR < (shared := min(shared_length(tokens, other), len(other) - 1)) <= stop:
                table.want(shared)

    def admit(self, table: Any, match: Match, tokens: list[int], usable: int) -> int:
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

    def release(self, table: Any, tokens: list[int]) -> None:
        if self._leaves_snapshots(table) and table.position:
            is_near = table.last and table.last.kept and table.position - table.last.position <= NEAR
            blocks = self._blocks_at_end(table, tokens)
            self._take_snapshot(table, tokens, table.position, "edge" if is_near else "reply", blocks)
            self.snapshots.refresh(self._trail(table, tokens, table.position), self.pool.clock)
        super().release(table, tokens)
        table.position, table.last = 0, None

    def _leaves_snapshots(self, table: BlockTable) -> bool:
        return self.reuse and not table.private

    def _trail(self, table: BlockTable, tokens: list[int], limit: int) -> list[Snapshot]:
        self.full.key(table, tokens, limit // self.block_size)
        return list(self.snapshots.along(table.keys, tokens, limit))

    def _pass_through(self, table: ResumingTable, tokens: list[int], limit: int) -> None:
        """Counts the snapshots in a sequence's first tokens as used, and as being what it takes them for."""
        trail, table.ending = self._trail(table, tokens, limit), []
        for snapshot in trail:
            snapshot.overtaken()
        for snapshot in trail:
            snapshot.mark(table.points.get(snapshot.position, "interval"), table.ending)
        self.snapshots.refresh(trail, self.pool.clock)
        table.last = trail[-1] if trail else None

    def _take_snapshot(
        self, table: ResumingTable, tokens: list[int], position: int, kind: Kind, blocks: list[int]
    ) -> None:
        index = (position - 1) // self.block_size
        parent, tail = self.full.key(table, tokens, index), tuple(tokens[index * self.block_size : position])
        snapshot = self.snapshots.add(Snapshot(position, parent, tail, table.scope, blocks))
        snapshot.mark(kind, table.ending)
        is_after_last = table.last and table.last.position < position
        self.snapshots.refresh(
            [snapshot], self.pool.clock, table.last if is_after_last else snapshot.previous
        )
        table.last = snapshot

    def _free_up(self, pages: int, rank: float = math.inf) -> None:
        """Evicts the lowest in rank until so many pages are free, but nothing that has `rank` or more."""
        while len(self.pool.free) < pages:
            # To drop a snapshot whose blocks are all held would free nothing.
            unheld = (
                each for each in self.snapshots if not all(map(self.pool.holders.__getitem__, each.blocks))
            )
            weakest = min(unheld, key=lambda snapshot: snapshot.rank, default=None)
            self._evict_blocks(pages, min(weakest.rank, rank) if weakest else rank)
            if len(self.pool.free) >= pages or not weakest or weakest.rank >= rank:
                return
            self._drop(weakest)
            self._prune(weakest)

    def _prune(self, dropped: Snapshot) -> None:
        """Evicts the blocks that led only to this snapshot, such as those of a dropped thought."""
        index = self.full.index
        block: int | None = index.closest(dropped.parent, dropped.tail)[1]
        while block is not None and block in self.full.idle:
            entry = index.entries[block]
            if (entry.key and index.has_children(entry.key)) or self.snapshots.end_in(entry):
                return
            self.full.discard(block)
            block = index.full.get(entry.parent)

    def _evict_blocks(self, pages: int, rank: float) -> None:
        idle = self.full.idle
        while len(self.pool.free) < pages and idle and idle[next(iter(idle))].clock + BLOCK_GRACE < rank:
            self.full.discard(next(iter(idle)))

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
