"""Keeps one group's blocks of keys and values findable by their text, in the pool and on disk."""

import time
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.cache.disk import DiskTier, Filed
from tokenloom.cache.pool import BlockMemory, BlockPool, Group
from tokenloom.cache.prefix import Entry, PrefixIndex, block_key, tagged
from tokenloom.plan import Chunk


@dataclass(slots=True)
class BlockTable:
    """What one sequence has in the pool."""

    scope: bytes
    keys: list[bytes]  # keys[i] stands for all the text before block i; they outlive a preemption
    blocks: "array[int]" = field(default_factory=lambda: array("i"))  # as the device reads them
    room: int = 0  # it needs nothing more from the pool for its next step, up to this length
    published: int = 0  # tokens that the index knows of
    found: int = 0  # tokens whose blocks were in the cache when it was admitted
    private: bool = False  # its scope was erased while it ran, so it leaves nothing behind

    def held(self) -> Iterable[int]:
        return self.blocks

    def place(self, chunk: Chunk) -> Chunk:
        """Tells a chunk where the sequence's other memories lie, if it has any."""
        return chunk


class Use(NamedTuple):
    time: float
    clock: int  # the pool's


class KVBlocks:
    def __init__(self, group: Group, pool: BlockPool, block_size: int, disk: DiskTier | None) -> None:
        self.group, self._pool, self._size, self._disk = group, pool, block_size, disk
        self.index = PrefixIndex()
        self.idle: OrderedDict[int, Use] = OrderedDict()  # cached and unheld: least recently used first

    def key(self, table: BlockTable, tokens: list[int], blocks: int) -> bytes:
        """It stands for the text of so many blocks."""
        while (done := len(table.keys) - 1) < blocks:
            table.keys.append(block_key(table.keys[-1], tokens[done * self._size : (done + 1) * self._size]))
        return table.keys[blocks]

    def share(self, block: int) -> None:
        self.idle.pop(block, None)
        self._pool.share(block)

    def release(self, block: int) -> None:
        if not self._pool.release(block):
            return
        entry = self.index.entries.get(block)
        if entry is None:
            self.discard(block)
        elif (sibling := self._covering(entry)) is not None:
            self._supersede(block, sibling)
        else:
            self._rest(block)

    def discard(self, block: int) -> None:
        """Takes it out of the cache. If it is held, its pages are freed when it is released."""
        self.index.remove(block)
        if not self._pool.holders[block]:
            self.idle.pop(block, None)
            if self._disk:
                self._disk.rescue(block, self.group.memory)
            self._pool.give_back(block)

    def publish(self, table: BlockTable, tokens: list[int], computed: int) -> None:
        """Offers the first `computed` tokens to others. A partial block is offered as far as it goes."""
        if computed <= table.published:
            return
        size = self._size
        for index in range(table.published // size, -(-computed // size)):
            own, held = table.blocks[index], tuple(tokens[index * size : min((index + 1) * size, computed)])
            key = self.key(table, tokens, index + 1) if len(held) == size else None
            if key is not None and (first := self.index.full.get(key, own)) != own:
                # Another sequence wrote the same block first: keep one.
                table.blocks[index] = first
                self.share(first)
                self._pool.release(own)
                self._supersede(own, first)
            else:
                self.index.add(Entry(held, own, table.keys[index], key, table.scope))
        table.published = computed

    def copy(self, source: int, target: int) -> None:
        self.group.memory.copy_block(self._pool.pages_of(source), self._pool.pages_of(target))

    def on_disk(self, parent: bytes, wanted: Sequence[int]) -> int:
        """How many of these tokens a file has."""
        disk = self._disk
        return max(disk.has(under, wanted) for under, _ in self._shelves(parent)) if disk else 0

    def load(self, parent: bytes, wanted: Sequence[int], known: int, block: int) -> int:
        """Fills `block` if a file has more than `known` of these tokens. Says how many the block has now."""
        for under, memory in self._shelves(parent):
            if self._disk and known < len(wanted):
                known = max(known, self._disk.load(under, wanted, known, self._pool.pages_of(block), memory))
        return known

    def filed(self, blocks: Iterable[int]) -> list[Filed]:
        """Those of them that are cached, as the disk tier takes them."""
        entries, (memory, _, tag, _) = self.index.entries, self.group
        return [
            Filed(entry._replace(parent=tagged(entry.parent, tag)), self._pool.pages_of(block), memory)
            for block in blocks
            if (entry := entries.get(block))
        ]

    def expire(self, before: float) -> None:
        while self.idle and self.idle[oldest := next(iter(self.idle))].time < before:
            self.discard(oldest)

    def of_scope(self, scope: bytes) -> list[int]:
        return [block for block, entry in self.index.entries.items() if entry.scope == scope]

    def _rest(self, block: int) -> None:
        self.idle[block] = Use(time.monotonic(), self._pool.clock)

    def _supersede(self, block: int, better: int) -> None:
        """Nobody holds `block`, and `better` has all that it has."""
        self.discard(block)

    def _covering(self, entry: Entry) -> int | None:
        """For a partial block: a sibling that starts with all of its tokens."""
        if entry.key is not None:
            return None
        self.index.remove(entry.block)
        shared, sibling = self.index.closest(entry.parent, entry.tokens)
        self.index.add(entry)
        return sibling if shared == len(entry.tokens) else None

    def _shelves(self, parent: bytes) -> list[tuple[bytes, BlockMemory]]:
        """Where a file that follows `parent` may be listed, and what reads it."""
        memory, _, tag, within_whole = self.group
        return [(tagged(parent, tag), memory), *([(parent, within_whole)] if within_whole else [])]
