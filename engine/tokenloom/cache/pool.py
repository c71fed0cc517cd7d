"""Counts who uses each block. A block is free, in use, or idle: unused, but worth keeping."""

from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    def __init__(self, size: int, on_evict: Callable[[int], None]) -> None:
        self.size = size
        self.users = [0] * size
        self.uses = [0] * size  # how often each has been taken: what was noted of an earlier use is stale
        # A stack, so that memory which has been touched is used again before fresh memory.
        self.free = list(reversed(range(size)))
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._on_evict = on_evict

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def take(self) -> int:
        if self.free:
            block = self.free.pop()
        else:
            block, _ = self.idle.popitem(last=False)
            self._on_evict(block)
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
                self.idle[block] = None
            else:
                self.free.append(block)
