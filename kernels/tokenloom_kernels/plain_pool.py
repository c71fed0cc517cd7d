"""The simplest layout of a layer's share of a block, which the reference and CUDA back ends both have.

It is [kv_heads, keys or values, BLOCK_SIZE, head_size]. In int8 the scales follow all of that, as
[kv_heads, keys or values, BLOCK_SIZE] fp32.
"""

import torch
from torch import Tensor

from tokenloom_kernels.operands import BLOCK_SIZE, KVLayer, KVShape


def layer_bytes(shape: KVShape, dtype: torch.dtype) -> int:
    head = shape.head_size + torch.float32.itemsize if shape.int8 else shape.head_size * dtype.itemsize
    return shape.kv_heads * 2 * BLOCK_SIZE * head


def kv_layer(memory: Tensor, shape: KVShape, dtype: torch.dtype) -> KVLayer:
    heads = (shape.kv_heads, 2, BLOCK_SIZE)
    if not shape.int8:
        return KVLayer(*memory.view(dtype).unflatten(1, (*heads, shape.head_size)).unbind(2))
    numbers, scales = memory.tensor_split([shape.kv_heads * 2 * BLOCK_SIZE * shape.head_size], dim=1)
    keys, values = numbers.view(torch.int8).unflatten(1, (*heads, shape.head_size)).unbind(2)
    key_scales, value_scales = scales.view(torch.float32).unflatten(1, heads).unbind(2)
    return KVLayer(keys, values, key_scales=key_scales, value_scales=value_scales)
