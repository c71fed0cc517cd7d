"""Counts the sequences that hold each block. A block is free, held, or idle: unheld, but worth keeping."""

import time
from collections import OrderedDict
from typing import Protocol


class BlockMemory(Protocol):
    """The keys and values themselves."""

    @property
    def block_bytes(self) -> int: ...

    def touch_block(self, block: int) -> None:
        """Has the system find memory for a block that has never been written."""

    def copy_block(self, source: int, target: int) -> None: ...

    def mark_written(self) -> None:
        """A device may still be writing blocks. Exports wait for all that it has been asked until now."""

    def export_block(self, block: int, tokens: int) -> memoryview:
        """A copy, with zeros after the first `tokens` slots. It only reads, so any thread may call it."""

    def import_block(self, block: int, data: memoryview) -> None:
        """The caller may change `data` as soon as this returns."""


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        # How often each has been taken. Whatever was noted about an earlier generation of a block is stale.
        self.generations = [0] * size
        # A stack, so that memory which has been touched is used again before fresh memory.
        self.free = list(reversed(range(size)))
        self.idle: OrderedDict[int, float] = OrderedDict()  # since when: least recently used first

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def take(self) -> int:
        """A free block if there is one, or else the one that has been idle longest."""
        block = self.free.pop() if self.free else self.idle.popitem(last=False)[0]
        self.holders[block] = 1
        self.generations[block] += 1
        return block

    def share(self, block: int) -> None:
        self.idle.pop(block, None)
        self.holders[block] += 1

    def release(self, block: int, keep: bool) -> None:
        self.holders[block] -= 1
        if self.holders[block] == 0:
            if keep:
                self.idle[block] = time.monotonic()
            else:
                self.free.append(block)

    def discard(self, block: int) -> None:
        """It is no longer worth keeping."""
        if self.idle.pop(block, None) is not None:
            self.free.append(block)
