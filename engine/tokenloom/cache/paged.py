"""Gives each sequence its blocks, starting with those that already hold the start of its text.

Whole blocks are shared. A block that matches only in part is copied, since its next slots belong
to another text. A sequence holds every block back to the first, and releases them last first, so
eviction takes a tail before the blocks that lead to it.
"""

from dataclasses import dataclass, field

from tokenloom.cache.pool import BlockPool
from tokenloom.cache.prefix import Entry, PrefixIndex, block_key
from tokenloom.plan import BlockCopy


@dataclass(slots=True)
class BlockTable:
    keys: list[bytes]  # keys[i] stands for all the text before block i; they outlive a preemption
    blocks: list[int] = field(default_factory=list)
    published: int = 0  # tokens that the index knows of


@dataclass(frozen=True, slots=True)
class Match:
    tokens: int  # how many needn't be computed
    shared: list[int]  # whole blocks
    partial: int | None = None  # the block that holds the rest


class PagedCache:
    def __init__(self, blocks: int, block_size: int, fingerprint: bytes, reuse: bool = True) -> None:
        self.block_size, self.reuse = block_size, reuse
        self.index = PrefixIndex()
        self.pool = BlockPool(blocks, self._evict)
        self._fingerprint = fingerprint

    def new_table(self) -> BlockTable:
        return BlockTable([block_key(self._fingerprint, ())])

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

    def admit(self, table: BlockTable, match: Match, length: int) -> list[BlockCopy]:
        """Fills an empty table for `length` tokens, which must fit."""
        for block in match.shared:
            self.pool.share(block)
        table.blocks = list(match.shared)
        table.published = len(match.shared) * self.block_size
        self.grow(table, length)
        # Growing may have evicted the source, but nothing overwrites it before the copy is made.
        return [] if match.partial is None else [BlockCopy(match.partial, table.blocks[len(match.shared)])]

    def grow(self, table: BlockTable, length: int) -> bool:
        """Makes room for `length` tokens, or changes nothing and says False."""
        missing = self._blocks_for(length) - len(table.blocks)
        if missing > self.pool.available:
            return False
        table.blocks += [self.pool.take() for _ in range(missing)]
        return True

    def publish(self, table: BlockTable, tokens: list[int], computed: int) -> None:
        """Offers the first `computed` tokens to others. A partial block is offered as far as it goes."""
        if not self.reuse:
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
                self.index.add(Entry(held, own, table.keys[index], key))
        table.published = computed

    def release(self, table: BlockTable) -> None:
        for block in reversed(table.blocks):
            self._drop_if_covered(block)
            self.pool.release(block, keep=block in self.index.entries)
        table.blocks, table.published = [], 0

    def _drop_if_covered(self, block: int) -> None:
        """Forgets a partial block whose tokens all stand at the start of a sibling."""
        entry = self.index.entries.get(block)
        if entry is not None and entry.key is None:
            self.index.remove(block)
            if self.index.closest(entry.parent, entry.tokens)[0] < len(entry.tokens):
                self.index.add(entry)

    def _evict(self, block: int) -> None:
        self.index.remove(block)

    def _key(self, table: BlockTable, tokens: list[int], blocks: int) -> bytes:
        while (done := len(table.keys) - 1) < blocks:
            start = done * self.block_size
            table.keys.append(block_key(table.keys[-1], tokens[start : start + self.block_size]))
        return table.keys[blocks]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
