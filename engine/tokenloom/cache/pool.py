"""Counts who uses each block. A block is free, in use, or idle: unused, but worth keeping."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol


class BlockMemory(Protocol):
    """The keys and values themselves."""

    @property
    def block_bytes(self) -> int: ...

    def touch_block(self, block: int) -> None:
        """Has the system find memory for a block that has never been written."""

    def copy_block(self, source: int, target: int) -> None: ...

    def export_block(self, block: int, tokens: int) -> memoryview:
        """A copy, with zeros after the first `tokens` slots."""

    def import_block(self, block: int, data: memoryview) -> None: ...


class BlockPool:
    def __init__(self, size: int, on_take: Callable[[int], None]) -> None:
        self.size = size
        self.users = [0] * size
        self.uses = [0] * size  # how often each has been taken: what was noted of an earlier use is stale
        # A stack, so that memory which has been touched is used again before fresh memory.
        self.free = list(reversed(range(size)))
        self.idle: OrderedDict[int, float] = OrderedDict()  # since when: least recently used first
        self._on_take = on_take

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def take(self) -> int:
        block = self.free.pop() if self.free else self.idle.popitem(last=False)[0]
        self._on_take(block)
        self.users[block] = 1
        self.uses[block] += 1
        return block

    def share(self, block: int) -> None:
        self.idle.pop(block, None)
        self.users[block] += 1

    def release(self, block: int, keep: bool) -> None:
        self.users[block] -= 1
        if self.users[block] == 0:
            if keep:
                self.idle[block] = time.monotonic()
            else:
                self.free.append(block)

    def discard(self, block: int) -> None:
        """It is no longer worth keeping."""
        if self.idle.pop(block, None) is not None:
            self.free.append(block)
