"""Gives each sequence its blocks, starting with those that already hold the start of its text.

Whole blocks are shared. A block that matches only in part is copied, since its next slots belong
to another text. A sequence holds every block back to the first, and releases them last first, so
eviction takes a tail before the blocks that lead to it.
"""

import time
from array import array
from dataclasses import dataclass, field

from tokenloom.cache.disk import DiskTier
from tokenloom.cache.pool import BlockMemory, BlockPool
from tokenloom.cache.prefix import Entry, PrefixIndex, block_key

READY_BYTES = 96 << 20


@dataclass(slots=True)
class BlockTable:
    scope: bytes
    keys: list[bytes]  # keys[i] stands for all the text before block i; they outlive a preemption
    blocks: "array[int]" = field(default_factory=lambda: array("i"))  # as the device reads them
    published: int = 0  # tokens that the index knows of
    private: bool = False  # its scope was erased while it ran, so it leaves nothing behind


@dataclass(frozen=True, slots=True)
class Match:
    tokens: int  # how many needn't be computed
    shared: list[int]  # whole blocks
    partial: int | None = None  # the block that holds the rest


class PagedCache:
    def __init__(
        self,
        memory: BlockMemory,
        blocks: int,
        block_size: int,
        fingerprint: bytes,
        reuse: bool = True,
        ttl: float | None = None,
        disk: DiskTier | None = None,
    ) -> None:
        self.block_size, self.reuse, self.ttl, self.disk = block_size, reuse, ttl, disk
        self.index = PrefixIndex()
        self.pool = BlockPool(blocks)
        self._memory, self._fingerprint, self._touched = memory, fingerprint, -1

    def new_table(self, scope: bytes) -> BlockTable:
        return BlockTable(scope, [block_key(self._fingerprint + scope, ())])

    def match(self, table: BlockTable, tokens: list[int], usable: int) -> Match:
        """The longest cached start of the first `usable` tokens."""
        size = self.block_size
        shared: list[int] = []
        while (len(shared) + 1) * size <= usable:
            block = self.index.full.get(self._key(table, tokens, len(shared) + 1))
            if block is None:
                break
            shared.append(block)
        start = len(shared) * size
        rest, block = self.index.closest(table.keys[len(shared)], tokens[start : min(start + size, usable)])
        return Match(start + rest, shared, block if rest else None)

    def fits(self, match: Match, length: int) -> bool:
        in_use = sum(block not in self.pool.idle for block in match.shared)
        return self._blocks_for(length) - in_use <= self.pool.available

    def admit(self, table: BlockTable, match: Match, tokens: list[int], usable: int) -> int:
        """Fills an empty table for `tokens`, which must fit, and says how many of them it already holds."""
        for block in match.shared:
            self.pool.share(block)
        table.blocks = array("i", match.shared)
        table.published = len(match.shared) * self.block_size
        self.grow(table, len(tokens))
        if match.partial is not None:  # growing may have evicted it, but nothing has overwritten it
            self._memory.copy_block(match.partial, table.blocks[len(match.shared)])
        return self._load(self.disk, table, tokens, match.tokens, usable) if self.disk else match.tokens

    def grow(self, table: BlockTable, length: int) -> bool:
        """Makes room for `length` tokens, or changes nothing and says False."""
        missing = self._blocks_for(length) - len(table.blocks)
        if missing > self.pool.available:
            return False
        table.blocks.extend(self._take() for _ in range(missing))
        return True

    def publish(self, table: BlockTable, tokens: list[int], computed: int) -> None:
        """Offers the first `computed` tokens to others. A partial block is offered as far as it goes."""
        if not self.reuse or table.private or computed == table.published:
            return
        size = self.block_size
        for index in range(table.published // size, self._blocks_for(computed)):
            own = table.blocks[index]
            held = tuple(tokens[index * size : min((index + 1) * size, computed)])
            key = self._key(table, tokens, index + 1) if len(held) == size else None
            if key is not None and key in self.index.full:
                # Another sequence wrote the same block first: keep one.
                table.blocks[index] = self.index.full[key]
                self.pool.share(table.blocks[index])
                self.index.remove(own)
                self.pool.release(own, keep=False)
            else:
                self.index.add(Entry(held, own, table.keys[index], key, table.scope))
        table.published = computed

    def release(self, table: BlockTable) -> None:
        if self.disk:
            self.disk.keep(
                [self.index.entries[block] for block in table.blocks if block in self.index.entries]
            )
        for block in reversed(table.blocks):
            self._drop_if_covered(block)
            self.pool.release(block, keep=block in self.index.entries)
        table.blocks, table.published = array("i"), 0

    def prepare_block(self) -> bool:
        """For idle moments: spares the next prompt a fresh block's page faults. False if enough are ready."""
        ready = min(READY_BYTES // self._memory.block_bytes, len(self.pool.free))
        next_up = self.pool.free[-1 : -ready - 1 : -1]
        fresh = (block for block in next_up if block > self._touched and not self.pool.generations[block])
        if (block := next(fresh, None)) is not None:
            self._memory.touch_block(block)
            self._touched = block
        return block is not None

    def expire(self) -> None:
        while self.ttl is not None and self.pool.idle:
            block, since = next(iter(self.pool.idle.items()))
            if time.monotonic() - since <= self.ttl:
                break
            self.index.remove(block)
            self.pool.discard(block)

    def forget(self, scope: bytes) -> tuple[int, int]:
        """How many blocks that took out of memory, and off the disk."""
        blocks = [block for block, entry in self.index.entries.items() if entry.scope == scope]
        for block in blocks:
            self.index.remove(block)
            self.pool.discard(block)
        return len(blocks), self.disk.forget(scope) if self.disk else 0

    def close(self) -> None:
        if self.disk:
            self.disk.close()

    def _load(self, disk: DiskTier, table: BlockTable, tokens: list[int], known: int, usable: int) -> int:
        size = self.block_size
        for index in range(known // size, self._blocks_for(usable)):
            start, parent = index * size, self._key(table, tokens, index)
            wanted = tokens[start : min(start + size, usable)]
            known = max(known, start + disk.load(parent, wanted, known - start, table.blocks[index]))
            if known < start + size:
                break
        return known

    def _drop_if_covered(self, block: int) -> None:
        """Forgets a partial block whose tokens all stand at the start of a sibling."""
        entry = self.index.entries.get(block)
        if entry is not None and entry.key is None:
            self.index.remove(block)
            if self.index.closest(entry.parent, entry.tokens)[0] < len(entry.tokens):
                self.index.add(entry)

    def _take(self) -> int:
        """A block to write in. Whatever it held leaves the prefix cache."""
        block = self.pool.take()
        self.index.remove(block)
        if self.disk:
            self.disk.rescue(block)
        return block

    def _key(self, table: BlockTable, tokens: list[int], blocks: int) -> bytes:
        while (done := len(table.keys) - 1) < blocks:
            start = done * self.block_size
            table.keys.append(block_key(table.keys[-1], tokens[start : start + self.block_size]))
        return table.keys[blocks]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
