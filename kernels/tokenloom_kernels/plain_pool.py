"""The simplest layout of a KV pool, which the reference and CUDA back ends share.

A block holds its layers one after another, each as [kv_heads, keys or values, BLOCK_SIZE, head_size].
"""

from collections.abc import Sequence

import torch

from tokenloom_kernels.operands import BLOCK_SIZE, KVLayer, KVPool, KVShape


def layer_elements(shape: KVShape) -> int:
    return shape.kv_heads * 2 * BLOCK_SIZE * shape.head_size


def block_elements(layers: Sequence[KVShape]) -> int:
    return sum(map(layer_elements, layers))


def new_pool(layers: Sequence[KVShape], blocks: int, dtype: torch.dtype, device: torch.device) -> KVPool:
    memory = torch.empty(blocks, block_elements(layers), dtype=dtype, device=device)
    views = []
    for shape, part in zip(layers, memory.split(list(map(layer_elements, layers)), dim=1), strict=True):
        keys, values = part.unflatten(1, (shape.kv_heads, 2, BLOCK_SIZE, shape.head_size)).unbind(2)
        views.append(KVLayer(keys, values))
    return KVPool(memory, tuple(views))
