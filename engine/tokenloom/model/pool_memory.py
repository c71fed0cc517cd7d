"""Moves whole blocks of a KV pool: within it, and to and from the host's memory. A `BlockMemory`.

A GPU's blocks pass through pinned memory, which the card reads and writes by itself. PyTorch keeps such
buffers for the next call, and doesn't hand one out again until the copy that uses it has ended.
"""

import errno
import mmap

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom_kernels.operands import BLOCK_SIZE, KVPool


def pinned_buffer(size: int) -> torch.Tensor:
    """Raises an `OSError` if there is no room, which to the disk tier is only a miss."""
    try:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    except RuntimeError as error:
        raise OSError(errno.ENOMEM, "no pinned memory is left to copy it through") from error


class PoolMemory:
    def __init__(self, pool: KVPool) -> None:
        self._pool, self._bytes = pool, pool.blocks.view(torch.uint8)
        # On the CPU, through NumPy: torch would wake its own threads, to spin on the kernels' cores.
        self._host = self._bytes.numpy() if self._bytes.is_cpu else None
        self.block_bytes = self._bytes.shape[1]
        self._written = torch.cuda.Event() if self._host is None else None

    def touch_block(self, block: int) -> None:
        if self._host is not None:
            self._host[block, :: mmap.PAGESIZE] = 0

    def copy_block(self, source: int, target: int) -> None:
        if self._host is None:
            self._bytes[target] = self._bytes[source]
        else:
            self._host[target] = self._host[source]

    def mark_written(self) -> None:
        if self._written is not None:
            self._written.record()

    def export_block(self, block: int, tokens: int) -> memoryview:
        # The copy may wait long for the disk, and pinned memory is too scarce to be held meanwhile.
        copy = (self._download(block) if self._host is None else self._host[block]).copy()
        if tokens < BLOCK_SIZE:
            self._clear_slots(copy, first=tokens)
        return copy.data

    def import_block(self, block: int, data: memoryview) -> None:
        if self._host is None:
            # The steps run on this stream too, so the next one finds the block in place.
            pinned = pinned_buffer(self.block_bytes)
            pinned.numpy()[:] = np.frombuffer(data, np.uint8)
            self._bytes[block].copy_(pinned, non_blocking=True)
        else:
            self._host[block] = np.frombuffer(data, np.uint8)

    def _download(self, block: int) -> NDArray[np.uint8]:
        """Copies on a stream of its own, beside the steps that were launched since `mark_written`."""
        assert self._written is not None
        pinned = pinned_buffer(self.block_bytes)
        # PyTorch lends its streams in turn, from a set for each priority. Graphs are captured on a stream of
        # the normal priority, so one of a higher priority is never in the middle of a capture.
        stream = torch.cuda.Stream(self._bytes.device, priority=-1)
        stream.wait_event(self._written)
        with torch.cuda.stream(stream):
            return pinned.copy_(self._bytes[block]).numpy()  # which waits for this stream alone

    def _clear_slots(self, copy: NDArray[np.uint8], first: int) -> None:
        """They hold an earlier user's text. The copy is viewed as each layer views a block of the pool."""
        elements = torch.from_numpy(copy).view(self._pool.blocks.dtype)
        for layer in self._pool.layers:
            for part in (layer.keys, layer.values):
                start = part.storage_offset() - self._pool.blocks.storage_offset()
                elements.as_strided(part.shape[1:], part.stride()[1:], start)[:, first:] = 0
