"""Finds a text's states on disk, and chooses which of them are to stay there."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from tokenloom.cache.disk import DiskTier, Filed
from tokenloom.cache.pool import BlockPool, Group
from tokenloom.cache.prefix import Entry, tagged
from tokenloom.cache.snapshots import Kind, Snapshot, grace

DISK_SHARE = 0.25  # of the disk cache, that the states along one text may take


class Listing(NamedTuple):
    """What the disk tier knows a state by. With their count in front, its tokens never begin another's."""

    parent: bytes
    tokens: tuple[int, ...]


class StateFiles:
    def __init__(self, disk: DiskTier, group: Group, pool: BlockPool, block_size: int) -> None:
        self._disk, self._group, self._pool, self._size = disk, group, pool, block_size

    def along(
        self, keys: list[bytes], tokens: list[int], after: int, limit: int
    ) -> Iterator[tuple[int, Listing]]:
        """The files of a text's states from beyond `after` up to `limit`, by position, furthest first."""
        for index in reversed(range(after // self._size, -(-limit // self._size))):
            if self._disk.has_any(tagged(keys[index], self._group.tag)):
                start = index * self._size
                for position in range(min(start + self._size, limit), max(start, after), -1):
                    listing = self._listing(keys[index], tokens[start:position])
                    if self._disk.has(*listing) == len(listing.tokens):
                        yield position, listing

    def load(self, listing: Listing, state: int) -> bool:
        pages, nearly_all = self._pool.pages_of(state), len(listing.tokens) - 1
        return self._disk.load(*listing, nearly_all, pages, self._group.memory) > 0

    def remove(self, snapshot: Snapshot) -> None:
        self._disk.review(*self._listing(snapshot.parent, snapshot.tail), keep=False)

    def choose(
        self, trail: list[Snapshot], on_disk: Mapping[int, Listing], points: Mapping[int, Kind]
    ) -> list[Filed]:
        """Of a text's states in the pool and on disk, keeps the best. Gives those that are in the pool."""
        in_pool = {snapshot.position: snapshot for snapshot in trail}
        kinds = {position: points.get(position, "edge") for position in on_disk}
        kinds |= {snapshot.position: snapshot.kind for snapshot in trail}
        graces = {at: grace(kinds[at], at - before) for before, at in pairwise([0, *sorted(kinds)])}
        most = max(int(DISK_SHARE * self._disk.limit) // self._group.memory.block_bytes, 2)
        best = sorted(graces, key=lambda position: (graces[position], position), reverse=True)[:most]
        for position, listing in on_disk.items():
            self._disk.review(*listing, keep=position in best)
        return [self._filed(in_pool[position]) for position in best if position in in_pool]

    def _filed(self, snapshot: Snapshot) -> Filed:
        (state,), listing = snapshot.blocks, self._listing(snapshot.parent, snapshot.tail)
        entry = Entry(listing.tokens, state, listing.parent, None, snapshot.scope)
        return Filed(entry, self._pool.pages_of(state), self._group.memory)

    def _listing(self, parent: bytes, tail: Sequence[int]) -> Listing:
        return Listing(tagged(parent, self._group.tag), (len(tail), *tail))
