"""The simplest layout of a layer's share of a block, which the reference and CUDA back ends both have.

It is [kv_heads, keys or values, BLOCK_SIZE, head_size].
"""

import torch
from torch import Tensor

from tokenloom_kernels.operands import BLOCK_SIZE, KVLayer, KVShape


def layer_bytes(shape: KVShape, dtype: torch.dtype) -> int:
    return shape.kv_heads * 2 * BLOCK_SIZE * shape.head_size * dtype.itemsize


def kv_layer(memory: Tensor, shape: KVShape, dtype: torch.dtype) -> KVLayer:
    return KVLayer(
        *memory.view(dtype).unflatten(1, (shape.kv_heads, 2, BLOCK_SIZE, shape.head_size)).unbind(2)
    )
