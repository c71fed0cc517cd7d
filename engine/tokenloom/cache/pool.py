"""Hands out the pool's pages, and counts the sequences that hold each block.

In most models a block is one page. A state, or a block of layers with a window, takes several, which may lie
anywhere. It goes by the number of its first. A block that nobody holds stays taken for as long as it is
cached.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

Pages = Sequence[int]


class BlockMemory(Protocol):
    """The contents of one group's blocks."""

    @property
    def block_bytes(self) -> int:
        """When it is exported."""

    @property
    def page_bytes(self) -> int: ...

    def touch_page(self, page: int) -> None:
        """Has the system find memory for a page that has never been written."""

    def copy_block(self, source: Pages, target: Pages) -> None: ...

    def mark_written(self) -> None:
        """A device may still be writing blocks. Exports wait for all that it has been asked until now."""

    def export_block(self, pages: Pages, tokens: int) -> memoryview:
        """A copy, with zeros after the first `tokens` slots. It only reads, so any thread may call it."""

    def import_block(self, pages: Pages, data: memoryview) -> None:
        """The caller may change `data` as soon as this returns."""


class Group(NamedTuple):
    """Layers that remember alike, and so share their blocks."""

    memory: BlockMemory
    pages: int = 1  # in one block
    tag: bytes = b""  # sets its files apart from those of the model's other group
    within_whole: BlockMemory | None = None  # reads its share of an untagged file, which has all layers


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size, self.held = size, 0  # in pages
        self.holders = [0] * size
        # How often each has been taken. Whatever was noted about an earlier generation of a page is stale.
        self.generations = [0] * size
        # A stack, so that memory which has been touched is used again before fresh memory.
        self.free = list(reversed(range(size)))
        self.clock = 0  # counts admissions, and so tells which of two cached things was used later
        self._pages: dict[int, Pages] = {}  # of the blocks that have several

    @property
    def available(self) -> int:
        """The pages that are free, or that eviction could free."""
        return self.size - self.held

    def pages_of(self, block: int) -> Pages:
        return self._pages.get(block) or (block,)

    def take(self, count: int = 1) -> int:
        """A block of so many pages, which must be free."""
        pages = array("i", [self.free.pop() for _ in range(count)])
        for page in pages:
            self.generations[page] += 1
        if count > 1:
            self._pages[pages[0]] = pages
        self.share(pages[0])
        return pages[0]

    def share(self, block: int) -> None:
        if not self.holders[block]:
            self.held += len(self.pages_of(block))
        self.holders[block] += 1

    def release(self, block: int) -> bool:
        """Whether that was its last holder."""
        self.holders[block] -= 1
        if not self.holders[block]:
            self.held -= len(self.pages_of(block))
        return not self.holders[block]

    def give_back(self, block: int) -> None:
        """Nobody holds it, and it is not worth keeping."""
        self.free += reversed(self._pages.pop(block, (block,)))
