"""Moves one group's blocks: within the pool, and to and from the host's memory. A `BlockMemory`.

A GPU's blocks pass through pinned memory, which the card reads and writes by itself. PyTorch keeps such
buffers for the next call, and doesn't hand one out again until the copy that uses it has ended.
"""

import errno
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import BLOCK_SIZE, KVPool, KVShape
from tokenloom_kernels.pages import PageLayout, Place, cell_bytes


class Piece(NamedTuple):
    """Some bytes of a block: where they lie in its pages, and where in its exported form."""

    page: int  # which of the block's
    start: int
    size: int
    exported_at: int
    shape: KVShape | None = None  # if they are a layer's keys and values


def pinned_buffer(size: int) -> torch.Tensor:
    """Raises an `OSError` if there is no room, which to the disk tier is only a miss."""
    try:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    except RuntimeError as error:
        raise OSError(errno.ENOMEM, "no pinned memory is left to copy it through") from error


def joined(pieces: Sequence[Piece]) -> list[Piece]:
    """Those that are neighbours in both places become one."""
    runs = list(pieces[:1])
    for piece in pieces[1:]:
        page, start, size, at, _ = runs[-1]
        if (piece.page, piece.start, piece.exported_at) == (page, start + size, at + size):
            runs[-1] = Piece(page, start, size + piece.size, at)
        else:
            runs.append(piece)
    return runs


class PoolMemory:
    def __init__(self, kernels: Kernels, pool: KVPool, pieces: Sequence[Piece], block_bytes: int) -> None:
        self._kernels, self._pieces, self._runs = kernels, pieces, joined(pieces)
        self._bytes = pool.blocks.view(torch.uint8)
        # On the CPU, through NumPy: torch would wake its own threads, to spin on the kernels' cores.
        self._host = self._bytes.numpy() if self._bytes.is_cpu else None
        self.block_bytes, self.page_bytes = block_bytes, self._bytes.shape[1]
        self._written = torch.cuda.Event() if self._host is None else None

    def touch_page(self, page: int) -> None:
        if self._host is not None:
            self._host[page] = 0  # all of it, since NumPy keeps the interpreter lock for a few numbers

    def copy_block(self, source: Sequence[int], target: Sequence[int]) -> None:
        for from_page, to_page in zip(source, target, strict=True):
            if self._host is None:
                self._bytes[to_page] = self._bytes[from_page]
            else:
                self._host[to_page] = self._host[from_page]

    def mark_written(self) -> None:
        if self._written is not None:
            self._written.record()

    def export_block(self, pages: Sequence[int], tokens: int) -> memoryview:
        # The copy may wait long for the disk, and pinned memory is too scarce to be held meanwhile.
        copy = np.zeros(self.block_bytes, np.uint8)
        for page, start, size, at, _ in self._runs:
            place = pages[page], slice(start, start + size)
            copy[at : at + size] = (
                self._download(self._bytes[place]) if self._host is None else self._host[place]
            )
        if tokens < BLOCK_SIZE:
            self._clear_slots(copy, first=tokens)
        return copy.data

    def import_block(self, pages: Sequence[int], data: memoryview) -> None:
        for page, start, size, at, _ in self._runs:
            place, part = (pages[page], slice(start, start + size)), np.frombuffer(data, np.uint8, size, at)
            if self._host is None:
                # The steps run on this stream too, so the next one finds the block in place.
                pinned = pinned_buffer(size)
                pinned.numpy()[:] = part
                self._bytes[place].copy_(pinned, non_blocking=True)
            else:
                self._host[place] = part

    def _download(self, part: torch.Tensor) -> NDArray[np.uint8]:
        """Copies on a stream of its own, beside the steps that were launched since `mark_written`."""
        assert self._written is not None
        pinned = pinned_buffer(len(part))
        # PyTorch lends its streams in turn, from a set for each priority. Graphs are captured on a stream of
        # the normal priority, so one of a higher priority is never in the middle of a capture.
        stream = torch.cuda.Stream(self._bytes.device, priority=-1)
        stream.wait_event(self._written)
        with torch.cuda.stream(stream):
            return pinned.copy_(part).numpy()  # which waits for this stream alone

    def _clear_slots(self, copy: NDArray[np.uint8], first: int) -> None:
        """They hold an earlier user's text. The copy is viewed as each layer views a block of the pool."""
        for _, _, size, at, shape in self._pieces:
            if shape:
                for part in self._kernels.kv_layer(torch.from_numpy(copy[None, at : at + size]), shape).parts:
                    part[0, :, first:] = 0


def kv_memory(kernels: Kernels, pool: KVPool, exported: Sequence[Place], tables: range) -> PoolMemory:
    """For blocks with a page in each of `tables`. Exported, the `exported` layers lie one after another."""
    edges = accumulate((place.size for place in exported), initial=0)
    pieces = [
        Piece(tables.index(table), start, size, at, shape)
        for (shape, table, start, size), at in zip(exported, edges, strict=False)
        if table in tables
    ]
    return PoolMemory(kernels, pool, pieces, kernels.block_bytes([place.shape for place in exported]))


def state_memory(kernels: Kernels, pool: KVPool, layout: PageLayout) -> PoolMemory:
    """Exported, a state is its cells, one after another."""
    cell = cell_bytes(layout.state_shapes[0])
    total, in_page = cell * sum(shape.heads for shape in layout.state_shapes), cell * layout.cells_in_page
    pieces = [
        Piece(page, 0, min(in_page, total - at), at) for page, at in enumerate(range(0, total, in_page))
    ]
    return PoolMemory(kernels, pool, pieces, total)
