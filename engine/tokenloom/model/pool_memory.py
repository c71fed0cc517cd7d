"""Moves whole blocks of a KV pool: within it, and to and from the host's memory. A `BlockMemory`."""

import mmap

import numpy as np
import torch

from tokenloom_kernels.operands import BLOCK_SIZE, KVPool


class PoolMemory:
    def __init__(self, pool: KVPool) -> None:
        self._layers, self._bytes = pool.layers, pool.blocks.view(torch.uint8)
        # On the CPU, through NumPy: torch would wake its own threads, to spin on the kernels' cores.
        self._host = self._bytes.numpy() if self._bytes.is_cpu else None
        self.block_bytes = self._bytes.shape[1]

    def touch_block(self, block: int) -> None:
        if self._host is not None:
            self._host[block, :: mmap.PAGESIZE] = 0

    def copy_block(self, source: int, target: int) -> None:
        if self._host is None:
            self._bytes[target] = self._bytes[source]
        else:
            self._host[target] = self._host[source]

    def export_block(self, block: int, tokens: int) -> memoryview:
        for layer in self._layers if tokens < BLOCK_SIZE else ():  # those slots hold an earlier user's text
            layer.keys[block, :, tokens:] = layer.values[block, :, tokens:] = 0
        return (self._bytes[block].cpu().numpy() if self._host is None else self._host[block].copy()).data

    def import_block(self, block: int, data: memoryview) -> None:
        if self._host is None:
            self._bytes[block] = torch.frombuffer(data, dtype=torch.uint8)
        else:
            self._host[block] = np.frombuffer(data, np.uint8)
