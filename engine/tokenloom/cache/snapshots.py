"""Lists the snapshots: the points in a text from which a model with a state or a window can go on.

Each has a rank, and the lowest is evicted first. A rank is the number of the last request that passed through
the snapshot, plus a grace: so many requests for which it outlasts its neighbours. The ends of a conversation
have a long grace. Between them, the grace grows with the gap since the snapshot before, and so they thin
evenly.
"""

import heapq
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from tokenloom.cache.prefix import Entry
from tokenloom.request import Landmark

# Beside a request's landmarks: a multiple of the interval, a point where prompts have parted, one that trails
# a little behind a reply while it is written, and the reply's end.
Kind = Landmark | Literal["interval", "fork", "trailing", "reply"]

GRACE: dict[Kind, float] = {"setup": 26, "latest": 24, "fork": 23, "reply": 20, "recent": 16, "trailing": 12}
# A text's blocks leave just after the snapshots at its end, last first. The "setup" leaves with its block.
BLOCK_GRACE = 25
SPARE_GRACE = 10  # no other snapshot has more
LONG_GAP = 2048  # tokens. The kinds in GRACE count as having such a gap, and no other as having more
LIKELIHOOD: dict[Kind, float] = {"edge": 4, "interval": 1}  # of a prompt departing in the gap that one closes


def grace(kind: Kind, gap: int) -> float:
    return GRACE.get(kind) or min(math.log2(LIKELIHOOD[kind] * gap) / 2, SPARE_GRACE)


@dataclass(slots=True, eq=False)
class Snapshot:
    position: int  # how many tokens it comes after
    parent: bytes  # the key of the text before its last block
    tail: tuple[int, ...]  # its tokens in that block
    scope: bytes
    blocks: list[int]  # a state, or the blocks of a window
    kind: Kind = "interval"
    previous: "Snapshot | None" = None  # in the same text
    ending: "list[Snapshot]" = field(default_factory=list)  # those that mark the same prompt's latest turns
    clock: int = 0
    time: float = 0
    kept: bool = True

    @property
    def gap(self) -> int:
        """How many tokens it spares a prompt, beside the snapshot before it."""
        while self.previous and not self.previous.kept:
            self.previous = self.previous.previous
        return self.position - (self.previous.position if self.previous else 0)

    def mark(self, kind: Kind, ending: "list[Snapshot]") -> None:
        """It keeps the kind that it has, if that lasts longer."""
        if grace(kind, 1) >= grace(self.kind, 1):
            self.kind = kind
            if kind in GRACE and kind not in ("setup", "trailing"):
                self.ending = ending
                ending.append(self)

    def overtaken(self) -> "list[Snapshot]":
        """A prompt has passed through it. If it ended a conversation, gives those that no longer do."""
        if self.kind not in ("latest", "reply"):
            return []
        former = [each for each in self.ending if each.ending is self.ending and each.kind != "setup"]
        for each in former:
            each.kind, each.ending = "edge", []
        return former


class Snapshots:
    def __init__(self, block_size: int, pages: int) -> None:
        """`pages` is about what one of them takes."""
        self._size, self._pages = block_size, pages
        self._by_use: OrderedDict[Snapshot, None] = OrderedDict()  # least recently used first
        self._by_text: dict[bytes, dict[tuple[int, ...], Snapshot]] = {}  # by parent, and then by tail
        self._by_block: dict[int, list[Snapshot]] = {}
        # Made when eviction needs it. A rank in it may have risen since, and a snapshot may have gone.
        self._heap: list[tuple[float, int, Snapshot]] | None = None
        self._serials = count()

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._by_use)

    def __len__(self) -> int:
        return len(self._by_use)

    def rank(self, kind: Kind, gap: int, clock: int) -> float:
        """One that is small beside the blocks of its gap frees little, so it stays nearly as long."""
        blocks = (LONG_GAP if kind in GRACE else min(gap, LONG_GAP)) / self._size
        return clock + BLOCK_GRACE - (BLOCK_GRACE - grace(kind, gap)) * min(self._pages / blocks, 1)

    def rank_of(self, snapshot: Snapshot) -> float:
        return self.rank(snapshot.kind, snapshot.gap, snapshot.clock)

    def need(self, block: int) -> bool:
        return block in self._by_block

    def ending_in(self, block: Entry) -> list[Snapshot]:
        by_tail = self._by_text.get(block.parent, {})
        return [snapshot for tail, snapshot in by_tail.items() if block.tokens[: len(tail)] == tail]

    def weakest(self, can_go: Callable[[Snapshot], bool]) -> Snapshot | None:
        if self._heap is None:
            self._heap = sorted(map(self._ranked, self))
        heap, passed_over, weakest = self._heap, [], None
        while heap and not weakest:
            rank, _, snapshot = heap[0]
            if not snapshot.kept:
                heapq.heappop(heap)
            elif self.rank_of(snapshot) > rank:
                heapq.heapreplace(heap, self._ranked(snapshot))
            elif can_go(snapshot):
                weakest = snapshot
            else:
                passed_over.append(heapq.heappop(heap))
        for item in passed_over:
            heapq.heappush(heap, item)
        return weakest

    def add(self, new: Snapshot) -> Snapshot:
        """Gives the one that stands for that text, which may be an earlier one."""
        snapshot = self._by_text.setdefault(new.parent, {}).setdefault(new.tail, new)
        if snapshot is new:
            self._by_use[new] = None
            for block in new.blocks:
                self._by_block.setdefault(block, []).append(new)
        return snapshot

    def remove(self, snapshot: Snapshot) -> list[int]:
        """Gives the blocks that no other snapshot needs."""
        snapshot.kept, snapshot.ending = False, []
        del self._by_use[snapshot], self._by_text[snapshot.parent][snapshot.tail]
        if not self._by_text[snapshot.parent]:
            del self._by_text[snapshot.parent]
        for block in snapshot.blocks:
            self._by_block[block].remove(snapshot)
            if not self._by_block[block]:
                del self._by_block[block]
        return [block for block in snapshot.blocks if not self.need(block)]

    def move(self, block: int, better: int) -> None:
        for snapshot in self._by_block.pop(block, ()):
            snapshot.blocks[snapshot.blocks.index(block)] = better
            self._by_block.setdefault(better, []).append(snapshot)

    def along(self, keys: list[bytes], tokens: list[int], limit: int) -> Iterator[Snapshot]:
        """Those within the first `limit` tokens of a text, in order."""
        for start, parent in zip(range(0, limit, self._size), keys, strict=False):
            if by_tail := self._by_text.get(parent):
                for stop in sorted({start + len(tail) for tail in by_tail}):
                    if stop <= limit and (snapshot := by_tail.get(tuple(tokens[start:stop]))):
                        yield snapshot

    def refresh(self, trail: Iterable[Snapshot], clock: int) -> None:
        """These have just been used. They are all those in the start of one text, in order."""
        self._heap, previous = None, None
        for snapshot in trail:
            self.use(snapshot, clock, previous)
            previous = snapshot

    def use(self, snapshot: Snapshot, clock: int, previous: Snapshot | None) -> None:
        snapshot.previous, snapshot.clock, snapshot.time = previous, clock, time.monotonic()
        self._by_use.move_to_end(snapshot)
        if self._heap is not None:
            heapq.heappush(self._heap, self._ranked(snapshot))
            if len(self._heap) > 2 * len(self) + 64:  # most of it has gone
                self._heap = None

    def _ranked(self, snapshot: Snapshot) -> tuple[float, int, Snapshot]:
        return self.rank_of(snapshot), next(self._serials), snapshot
