"""The cache of a model in which some layers look only at a window of the latest tokens.

Those layers have blocks of their own, and a sequence holds only the ones that its next step will read or
write. A snapshot is the blocks of the window that ends at its point. A block that has left the window and is
in no snapshot is given up. The latest few of those stay idle, and are the first to be evicted. While they
last, a prompt can go on from between two snapshots too.
"""

import math
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenloom.cache.blocks import BlockTable, KVBlocks
from tokenloom.cache.disk import Filed
from tokenloom.cache.pool import Group, Pages
from tokenloom.cache.resuming import ResumingCache, ResumingTable
from tokenloom.cache.snapshots import Snapshots
from tokenloom.plan import Chunk

MOST_IDLE = 64


def most_window_blocks(length: int, window: int, step_tokens: int, block_size: int) -> int:
    """That a sequence holds at once. The span may begin inside a block, and a partial block may be copied."""
    return min(math.ceil(length / block_size), math.ceil((window + step_tokens) / block_size) + 1) + 1


@dataclass(slots=True, kw_only=True)
class WindowTable(ResumingTable):
    pages_of: Callable[[int], Pages]
    window: BlockTable  # the windowed layers' blocks. It shares this table's keys
    behind: int = 0  # so many of them have been given up, and their entries mean nothing

    def in_window(self) -> "array[int]":
        return self.window.blocks[self.behind :]

    def held(self) -> Iterable[int]:
        return [*self.blocks, *self.in_window()]

    def place(self, chunk: Chunk) -> Chunk:
        """A block's first pages make one table, its second pages another, and so on."""
        given_up = array("i", [0]) * self.behind
        tables = zip(*map(self.pages_of, self.in_window()), strict=True)
        return chunk._replace(windows=tuple(given_up + array("i", pages) for pages in tables))


class WindowBlocks(KVBlocks):
    """Those that a snapshot needs are never idle: they leave with their last snapshot."""

    def __init__(self, snapshots: Snapshots, *settings: Any) -> None:
        super().__init__(*settings)
        self._snapshots = snapshots

    def _rest(self, block: int) -> None:
        if not self._snapshots.need(block):
            super()._rest(block)
        if len(self.idle) > MOST_IDLE:
            self.discard(next(iter(self.idle)))

    def _supersede(self, block: int, better: int) -> None:
        if self._snapshots.need(block):
            self._snapshots.move(block, better)
            self.idle.pop(better, None)
        super()._supersede(block, better)


class WindowCache(ResumingCache[WindowTable]):
    def __init__(self, group: Group, window: int, step_tokens: int, *settings: Any) -> None:
        self._window, self._step_tokens, self._pages = window, step_tokens, group.pages
        super().__init__(*settings)
        self.windowed = WindowBlocks(self.snapshots, group, self.pool, self.block_size, self.disk)

    def grow(self, table: WindowTable, length: int) -> bool:
        own, reach = table.window.blocks, min(length, table.position + self._step_tokens)
        blocks = max(self._blocks_for(length) - len(table.blocks), 0)
        missing = max(self._blocks_for(reach) - len(own), 0)
        if blocks + missing * self._pages > self.pool.available:
            return False
        self._add_blocks(table, length)
        self._free_up(missing * self._pages)
        own.extend(self.pool.take(self._pages) for _ in range(missing))
        table.room = min(table.room, len(own) * self.block_size)
        return True

    def publish(self, table: WindowTable, tokens: list[int], computed: int) -> None:
        super().publish(table, tokens, computed)
        if self._may_keep(table):
            self.windowed.publish(table.window, tokens, computed)

    def advance(self, table: WindowTable, tokens: list[int], chunk: Chunk, computed: int) -> None:
        behind = self._indexes(computed).start
        if behind > table.behind or any(table.points_up_to(computed)):
            self.publish(table, tokens, computed)
        self._take_snapshots(table, tokens, computed, partial(self._blocks_at, table))
        self._give_up(table, behind)
        table.position = computed

    def release(self, table: WindowTable, tokens: list[int]) -> None:
        super().release(table, tokens)
        self._empty_window(table)

    def cached_blocks(self, scope: bytes) -> list[int]:
        return super().cached_blocks(scope) + self.windowed.of_scope(scope)

    def _indexes(self, position: int) -> range:
        """Of the blocks that hold what the token at this position sees before it."""
        return range(max(position - self._window + 1, 0) // self.block_size, self._blocks_for(position))

    def _wanted(self, tokens: list[int], index: int, position: int) -> list[int]:
        return tokens[index * self.block_size : min((index + 1) * self.block_size, position)]

    def _closest(self, table: WindowTable, tokens: list[int], index: int, position: int) -> tuple[int, int]:
        """How many of the tokens before `position` the pool has in the block at `index`, and where."""
        parent = self.full.key(table, tokens, index)
        return self.windowed.index.closest(parent, self._wanted(tokens, index, position))

    def _give_up(self, table: WindowTable, behind: int) -> None:
        for block in table.window.blocks[table.behind : behind]:
            self.windowed.release(block)
        table.behind = behind

    def _empty_window(self, table: WindowTable) -> None:
        self._give_up(table, len(table.window.blocks))
        table.window, table.behind = BlockTable(table.scope, table.keys), 0

    def _empty_table(self, scope: bytes) -> WindowTable:
        keys = self._first_keys(scope)
        return WindowTable(scope, keys, pages_of=self.pool.pages_of, window=BlockTable(scope, keys))

    def _snapshot_pages(self) -> int:
        return (self._blocks_for(self._window) + 1) * self._pages

    def _pages_for(self, length: int) -> int:
        in_window = most_window_blocks(length, self._window, self._step_tokens, self.block_size)
        return self._blocks_for(length) + in_window * self._pages

    def _resumable(self, table: WindowTable, tokens: list[int], limit: int, with_disk: bool = False) -> int:
        """Walks back from `limit`, and starts a new window wherever a block falls short."""
        position = limit
        for index in reversed(range(self._blocks_for(limit))):
            if index < self._indexes(position).start:
                break
            wanted, (count, _) = (
                self._wanted(tokens, index, limit),
                self._closest(table, tokens, index, limit),
            )
            if with_disk and count < len(wanted):
                count = max(count, self.windowed.on_disk(table.keys[index], wanted))
            if count < len(wanted):
                position = index * self.block_size + count
        return position

    def _hold(self, table: WindowTable, tokens: list[int], position: int) -> None:
        for index in self._indexes(position):
            table.window.blocks.append(block := self._closest(table, tokens, index, position)[1])
            self.windowed.share(block)

    def _resume(self, table: WindowTable, tokens: list[int]) -> int:
        limit = table.found
        while True:
            self._empty_window(table)
            position = self._resumable(table, tokens, limit, with_disk=True)
            if (limit := self._fill(table, tokens, position)) == position:
                return position

    def _fill(self, table: WindowTable, tokens: list[int], position: int) -> int:
        """Gives the table the window before `position`. Says how far that went: a file may be damaged."""
        size, indexes, reached = self.block_size, self._indexes(position), position
        in_pool = [self._closest(table, tokens, index, position) for index in indexes]
        for count, block in in_pool:
            if count:  # so that making room for one can't evict another
                self.windowed.share(block)
        table.behind, table.window.published = indexes.start, indexes.start * size
        table.window.blocks = array("i", [0]) * indexes.start
        for index, (count, block) in zip(indexes, in_pool, strict=True):
            if count < size:
                self._free_up(self._pages)
                source, block = block, self.pool.take(self._pages)
                if count:
                    self.windowed.copy(source, block)
                    self.windowed.release(source)
                wanted = self._wanted(tokens, index, position)
                if (count := self.windowed.load(table.keys[index], wanted, count, block)) < len(wanted):
                    reached = min(reached, index * size + count)
            table.window.blocks.append(block)
        return reached

    def _blocks_at(self, table: WindowTable, position: int) -> list[int]:
        return [table.window.blocks[index] for index in self._indexes(position)]

    def _blocks_at_end(self, table: WindowTable, tokens: list[int]) -> list[int]:
        self.publish(table, tokens, table.position)
        return self._blocks_at(table, table.position)

    def _discard(self, block: int) -> None:
        self.windowed.discard(block)

    def _free_up(self, pages: int, rank: float = math.inf) -> None:
        while len(self.pool.free) < pages and self.windowed.idle:
            self._evict(self.windowed, next(iter(self.windowed.idle)))
        super()._free_up(pages, rank)

    def _filed(self, table: WindowTable, tokens: list[int]) -> list[Filed]:
        """All of the text's blocks that are still in the pool. The last window matters most."""
        indexes = range(self._blocks_for(table.position) if self._may_keep(table) else 0)
        in_pool = (self._closest(table, tokens, index, table.position) for index in reversed(indexes))
        return super()._filed(table, tokens) + self.windowed.filed(block for count, block in in_pool if count)

    def _expire(self, before: float) -> None:
        super()._expire(before)
        self.windowed.expire(before)

    def _forget(self, scope: bytes) -> None:
        super()._forget(scope)
        for block in self.windowed.of_scope(scope):
            self.windowed.discard(block)
