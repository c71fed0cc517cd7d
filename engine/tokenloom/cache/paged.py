"""Gives each sequence its blocks, starting with those that already hold the start of its text.

Whole blocks are shared. A block that matches only in part is copied, since its next slots belong
to another text. A sequence holds every block back to the first, and releases them last first, so
eviction takes a tail before the blocks that lead to it.
"""

import time
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from tokenloom.cache.blocks import BlockTable, KVBlocks
from tokenloom.cache.disk import DiskTier, Filed
from tokenloom.cache.evictions import Evictions
from tokenloom.cache.pool import BlockPool, Group
from tokenloom.cache.prefix import first_key
from tokenloom.plan import Chunk
from tokenloom.request import Request

READY_BYTES = 96 << 20

Table = TypeVar("Table", bound=BlockTable)  # the caches that add to this one have more in their tables


@dataclass(frozen=True, slots=True)
class Match:
    tokens: int  # how many needn't be computed
    found: int  # how many the blocks hold. That is more only where a snapshot is missing
    shared: list[int]  # whole blocks
    partial: int | None = None  # the block that holds the rest


class PagedCache(Generic[Table]):
    def __init__(
        self,
        group: Group,
        pages: int,
        block_size: int,
        fingerprint: bytes,
        reuse: bool = True,
        ttl: float | None = None,
        disk: DiskTier | None = None,
    ) -> None:
        self.block_size, self.reuse, self.ttl, self.disk = block_size, reuse, ttl, disk
        self.pool = BlockPool(pages)
        self.full = KVBlocks(group, self.pool, block_size, disk)  # of the layers that keep every token
        self.evictions = Evictions()
        self._fingerprint, self._touched = fingerprint, -1

    def new_table(self, request: Request) -> Table:
        return cast(Table, BlockTable(request.scope, self._first_keys(request.scope)))

    def match(self, table: Table, tokens: list[int], usable: int) -> Match:
        """The longest cached start of the first `usable` tokens."""
        size, index = self.block_size, self.full.index
        shared: list[int] = []
        while (len(shared) + 1) * size <= usable:
            block = index.full.get(self.full.key(table, tokens, len(shared) + 1))
            if block is None:
                break
            shared.append(block)
        start = len(shared) * size
        rest, block = index.closest(table.keys[len(shared)], tokens[start : min(start + size, usable)])
        return Match(start + rest, start + rest, shared, block if rest else None)

    def fits(self, match: Match, length: int) -> bool:
        in_use = sum(self.pool.holders[block] > 0 for block in match.shared)
        return self._pages_for(length) - in_use <= self.pool.available

    def admit(self, table: Table, match: Match, tokens: list[int], usable: int) -> int:
        """Fills an empty table for `tokens`, which must fit, and says how many needn't be computed."""
        self.pool.clock += 1
        for block in match.shared:
            self.full.share(block)
        table.blocks = array("i", match.shared)
        table.published = len(match.shared) * self.block_size
        self._add_blocks(table, len(tokens))
        if match.partial is not None:  # that may have evicted it, but nothing has overwritten it
            self.full.copy(match.partial, table.blocks[len(match.shared)])
        table.found = self._load(table, tokens, match.found, usable) if self.disk else match.found
        return table.found

    def grow(self, table: Table, length: int) -> bool:
        """Makes room for the next step of a sequence with `length` tokens, or says False."""
        return self._add_blocks(table, length)

    def reserve(self, table: Table, length: int, guesses: int) -> int:
        """Makes room for guesses after `length` tokens, and says how many fit."""
        self.grow(table, length + guesses)
        return min(guesses, table.room - length)

    def publish(self, table: Table, tokens: list[int], computed: int) -> None:
        if self._may_keep(table):
            self.full.publish(table, tokens, computed)

    def release(self, table: Table, tokens: list[int]) -> None:
        if self.disk:
            self.disk.keep(self._filed(table, tokens))
        for block in reversed(table.blocks):
            self.full.release(block)
        table.blocks, table.published, table.room = array("i"), 0, 0

    # Blocks that keep every token serve a prompt wherever it departs, so these three have nothing to do here.

    def prepare(self, table: Table, tokens: list[int], stop: int, waiting: Iterable[list[int]]) -> None:
        """The next step will compute a sequence's tokens up to `stop`. Its scope has these `waiting`."""

    def advance(self, table: Table, tokens: list[int], chunk: Chunk, computed: int) -> None:
        """The chunk has run, and so many of the sequence's tokens now count as computed."""

    def handover(self, twin: Table, tokens: list[int], wanted: list[int], end: int) -> int:
        """How many of its `tokens` a twin must compute, for the cache to serve `wanted` up to `end`."""
        return end

    # The rest is housekeeping.

    def prepare_page(self) -> bool:
        """For idle moments: spares the next prompt a fresh page's faults. False if enough are ready."""
        ready = min(self._ready_pages(), len(self.pool.free))
        next_up = self.pool.free[-1 : -ready - 1 : -1]
        fresh = (page for page in next_up if page > self._touched and not self.pool.generations[page])
        if (page := next(fresh, None)) is not None:
            self.full.group.memory.touch_page(page)
            self._touched = page
        return page is not None

    def expire(self) -> None:
        if self.ttl is not None:
            self._expire(time.monotonic() - self.ttl)

    def cached_blocks(self, scope: bytes) -> list[int]:
        return self.full.of_scope(scope)

    def forget(self, scope: bytes) -> tuple[int, int]:
        """How many blocks that took out of memory, and off the disk."""
        try:
            return len(self.cached_blocks(scope)), self.disk.forget(scope) if self.disk else 0
        finally:
            self._forget(scope)  # even if the disk refuses

    def close(self) -> None:
        if self.disk:
            self.disk.close()

    def _may_keep(self, table: Table) -> bool:
        """Whether what this sequence computes may enter the cache."""
        return self.reuse and not table.private

    def _add_blocks(self, table: Table, length: int) -> bool:
        missing = self._blocks_for(length) - len(table.blocks)
        if missing > self.pool.available:
            return False
        self._free_up(missing)
        table.blocks.extend(self.pool.take() for _ in range(missing))
        table.room = len(table.blocks) * self.block_size
        return True

    def _free_up(self, pages: int) -> None:
        """Evicts until so many pages are free. They must be available."""
        while len(self.pool.free) < pages:
            self._evict(self.full, next(iter(self.full.idle)))

    def _evict(self, blocks: KVBlocks, block: int) -> None:
        self.evictions.note("block", self.pool.pages_of(block), blocks.index.entries[block].scope)
        blocks.discard(block)

    def _load(self, table: Table, tokens: list[int], known: int, usable: int) -> int:
        size = self.block_size
        for index in range(known // size, self._blocks_for(usable)):
            start, parent = index * size, self.full.key(table, tokens, index)
            wanted = tokens[start : min(start + size, usable)]
            known = start + self.full.load(parent, wanted, known - start, table.blocks[index])
            if known < start + size:
                break
        return known

    def _filed(self, table: Table, tokens: list[int]) -> list[Filed]:
        """What the disk is to keep of a text. What it can best spare comes last."""
        return self.full.filed(table.blocks)

    def _expire(self, before: float) -> None:
        self.full.expire(before)

    def _forget(self, scope: bytes) -> None:
        for block in self.full.of_scope(scope):
            self.full.discard(block)

    def _ready_pages(self) -> int:
        return READY_BYTES // self.full.group.memory.page_bytes

    def _first_keys(self, scope: bytes) -> list[bytes]:
        return [first_key(self._fingerprint, scope)]

    def _pages_for(self, length: int) -> int:
        """The most that a sequence of this length holds."""
        return self._blocks_for(length)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
