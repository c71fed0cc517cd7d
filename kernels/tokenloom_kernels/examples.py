"""Ragged batches and pools on which to check any back end's paged operations.

Both are made to expose a wrong address: block tables are shuffled, and every slot that the batch
doesn't own holds NaN.
"""

import math
import random
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from tokenloom_kernels import int8_kv
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import BLOCK_SIZE, KVLayer, KVPool, KVShape, PagedBatch


def paged_batch(
    shapes: list[tuple[int, int]],
    blocks: int,
    seed: int = 0,
    device: torch.device | str = "cpu",
    pad_tokens: int = 0,
    pad_sequences: int = 0,
) -> PagedBatch:
    """One sequence for each (queries, length), in a pool of `blocks`, then that much padding.

    Every token id is 0. Each sequence's last row is an output, and each padding sequence adds a
    padding output. No sequence reads or stores a state.
    """
    table_edges = [0, *accumulate(math.ceil(length / BLOCK_SIZE) for _, length in shapes)]
    query_starts = [0, *accumulate(queries for queries, _ in shapes)]
    block_ids = random.Random(seed).sample(range(blocks), table_edges[-1])
    positions, slots = [], []
    for (queries, length), (start, end) in zip(shapes, pairwise(table_edges), strict=True):
        table = block_ids[start:end]
        for position in range(length - queries, length):
            positions.append(position)
            slots.append(table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE)

    def indices(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    tokens = len(positions)
    return PagedBatch(
        sizes=indices([tokens, len(shapes), len(shapes)]),
        token_ids=indices([0] * (tokens + pad_tokens)),
        positions=indices(positions + [0] * pad_tokens),
        slots=indices(slots + [-1] * pad_tokens),
        query_starts=indices(query_starts + [tokens] * pad_sequences),
        lengths=indices([length for _, length in shapes] + [0] * pad_sequences),
        table_starts=indices(table_edges[:-1] + [0] * pad_sequences),
        block_ids=indices(block_ids),
        output_rows=indices([end - 1 for end in query_starts[1:]] + [0] * pad_sequences),
        max_queries=max(queries for queries, _ in shapes),
        state_sources=indices([-1] * (len(shapes) + pad_sequences)),
        state_targets=indices([-1] * (tokens + pad_tokens)),
    )


def filled_pool(
    kernels: Kernels, layers: list[KVShape], batch: PagedBatch, blocks: int, seed: int = 0
) -> KVPool:
    """A pool in the back end's own layout: normal noise in the batch's slots, and NaN in the rest.

    The noise depends on the seed and the lengths, not on the layout or the block tables. In int8 it is
    rounded, and the rest has NaN for its scales.
    """
    pool = kernels.new_pool(layers, blocks)
    generator = torch.Generator().manual_seed(seed)
    live = [torch.empty(0, dtype=torch.int64)]
    for start, length in zip(batch.table_starts.tolist(), batch.lengths.tolist(), strict=True):
        positions = torch.arange(length)
        table = batch.block_ids.cpu().long()[start + positions // BLOCK_SIZE]
        live.append(table * BLOCK_SIZE + positions % BLOCK_SIZE)
    slots = torch.cat(live).to(pool.blocks.device)
    for layer, shape in zip(pool.layers, layers, strict=True):
        assert isinstance(layer, KVLayer)
        for part, scales in ((layer.keys, layer.key_scales), (layer.values, layer.value_scales)):
            noise = torch.randn(len(slots), shape.kv_heads, shape.head_size, generator=generator)
            if scales is None:
                part.fill_(math.nan)
            else:
                noise, steps = int8_kv.quantise(noise)
                part.fill_(-128)
                scales.fill_(math.nan)
                scales[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = steps.to(scales)
            part[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = noise.to(part)
    return pool


def exact_in_8_bits(x: Tensor) -> Tensor:
    """Numbers near those of x. Each 32 are a power of two times whole numbers, and each 16 reach 127."""
    halves = x.float().unflatten(1, (-1, 2, 16))
    peaks = halves.abs().amax(dim=3, keepdim=True)
    steps = (peaks.amax(dim=2, keepdim=True) / 127).log2().round().exp2()
    return ((halves * (127 / peaks)).round() * steps).flatten(1).to(x.dtype)
