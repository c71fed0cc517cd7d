"""The states of a draft model that has recurrent layers. They lie in its own pool, after the shared pages.

A draft can go on only from a position whose state it has. It keeps one for each request that it guesses for,
and one near the end of each prompt, for the conversation's next turn. The least recently used makes way, and
all that this costs is that the draft reads more.
"""

from collections import OrderedDict
from typing import NamedTuple

from tokenloom.cache.pool import BlockPool, Pages
from tokenloom.plan import Chunk
from tokenloom.request import NEAR, SequenceView
from tokenloom_kernels.operands import BLOCK_SIZE

DRAFT_STATES = 16


class Mark(NamedTuple):
    """Says which text a state has read."""

    position: int
    request_id: int | None = None  # that request's first tokens,
    block: tuple[int, int] | None = None  # or all up to the end of this generation of a block


class DraftStates:
    def __init__(self, pool: BlockPool, state_pages: int) -> None:
        starts = range(pool.size, pool.size + DRAFT_STATES * state_pages, state_pages)
        self._pool, self._free = pool, [range(start, start + state_pages) for start in starts]
        self._kept: OrderedDict[Mark, range] = OrderedDict()  # least recently used first
        self._in_step: dict[Mark, range] = {}  # those that this step reads or has written
        self._unsure: set[Mark] = set()  # of those, the ones that are yet to be written, or follow a guess

    def latest(self, sequence: SequenceView, limit: int) -> int:
        """The furthest position within `limit` from which it can go on."""
        marks = [*self._kept, *self._in_step.keys() - self._unsure]
        return max((mark.position for mark in marks if self._serves(mark, sequence, limit)), default=0)

    def place(self, chunk: Chunk, sequence: SequenceView) -> Chunk | None:
        """The chunk with its states, or None if there is no room for them."""
        source: Pages = ()
        if chunk.start:
            marks = (mark for mark in (*self._kept, *self._in_step) if mark.position == chunk.start)
            own = next((mark for mark in marks if self._serves(mark, sequence, chunk.start)), None)
            if own is None:
                return None  # it has just made way for another sequence's
            source = self._in_step[own] = self._in_step.get(own) or self._kept.pop(own)
        written = [Mark(chunk.stop, sequence.request.id)]
        turn = (len(sequence.request.prompt) - NEAR) // BLOCK_SIZE * BLOCK_SIZE
        if chunk.start < turn < chunk.stop:
            written.append(Mark(turn, block=self._block_before(sequence, turn)))
        if len(written) > len(self._free) + len(self._kept):
            return None
        for mark in written:
            reused = self._in_step.get(mark) or self._kept.pop(mark, None)
            self._in_step[mark] = reused or (
                self._free.pop() if self._free else self._kept.popitem(last=False)[1]
            )
            self._unsure.add(mark)
        states = tuple((mark.position, self._in_step[mark]) for mark in written)
        return chunk._replace(state=source, states_after=states)

    def confirm(self, sequence: SequenceView, position: int) -> None:
        """The states that this step wrote for the sequence are right, up to `position`."""
        self._unsure -= {mark for mark in self._unsure if self._serves(mark, sequence, position)}

    def begin_step(self) -> None:
        """Of the last step's states, each request keeps the furthest that is right."""
        furthest: dict[int | tuple[int, int] | None, Mark] = {}
        for mark in sorted(self._in_step.keys() - self._unsure, key=lambda mark: mark.position):
            furthest[mark.block or mark.request_id] = mark
        self._kept |= {mark: self._in_step.pop(mark) for mark in furthest.values()}
        self._free += self._in_step.values()
        self._in_step, self._unsure = {}, set()

    def _serves(self, mark: Mark, sequence: SequenceView, limit: int) -> bool:
        if mark.position > limit:
            return False
        if mark.block is None:
            return mark.request_id == sequence.request.id
        return mark.block == self._block_before(sequence, mark.position)

    def _block_before(self, sequence: SequenceView, position: int) -> tuple[int, int]:
        block = sequence.blocks[position // BLOCK_SIZE - 1]
        return block, self._pool.generations[block]
