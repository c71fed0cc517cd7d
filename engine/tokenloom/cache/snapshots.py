"""Lists the snapshots: the points in a text from which a model with a state or a window can go on.

Each has a rank, and the lowest is evicted first. A rank is the number of the last request that passed through
the snapshot, plus a grace: so many requests for which it outlasts its neighbours. The ends of a conversation
have a long grace. Between them, the grace grows with the gap since the snapshot before, and so they thin
evenly.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from tokenloom.cache.prefix import Entry
from tokenloom.request import Landmark

Kind = Landmark | Literal["interval", "reply"]

GRACE: dict[Kind, float] = {"setup": 48, "latest": 24, "reply": 20, "recent": 12}
BLOCK_GRACE = (
    25  # a text's blocks leave just after the snapshots at its end, which are of no use without them
)
SPARE_GRACE = 10  # no other snapshot has more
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
    def rank(self) -> float:
        while self.previous and not self.previous.kept:
            self.previous = self.previous.previous
        return self.clock + grace(self.kind, self.position - (self.previous.position if self.previous else 0))

    def mark(self, kind: Kind, ending: "list[Snapshot]") -> None:
        """It keeps the kind that it has, if that lasts longer."""
        if grace(kind, 1) >= grace(self.kind, 1):
            self.kind = kind
            if kind in GRACE and kind != "setup":
                self.ending = ending
                ending.append(self)

    def overtaken(self) -> None:
        """A prompt has passed through it. If it ended a conversation, that now has later turns."""
        if self.kind in ("latest", "reply"):
            ending = self.ending
            for each in ending:
                if each.ending is ending and each.kind != "setup":
                    each.kind, each.ending = "edge", []


class Snapshots:
    def __init__(self, block_size: int) -> None:
        self._size = block_size
        self._by_use: OrderedDict[Snapshot, None] = OrderedDict()  # least recently used first
        self._by_text: dict[bytes, dict[tuple[int, ...], Snapshot]] = {}  # by parent, and then by tail
        self._by_block: dict[int, list[Snapshot]] = {}

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._by_use)

    def __len__(self) -> int:
        return len(self._by_use)

    def need(self, block: int) -> bool:
        return block in self._by_block

    def end_in(self, block: Entry) -> bool:
        return any(block.tokens[: len(tail)] == tail for tail in self._by_text.get(block.parent, ()))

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

    def refresh(self, trail: Iterable[Snapshot], clock: int, previous: Snapshot | None = None) -> None:
        """These have just been used. They follow one another in a text, and `previous` comes before them."""
        now = time.monotonic()
        for snapshot in trail:
            snapshot.previous, snapshot.clock, snapshot.time, previous = previous, clock, now, snapshot
            self._by_use.move_to_end(snapshot)
