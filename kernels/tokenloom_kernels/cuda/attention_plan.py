"""Chooses the attention kernel's tiles and grids from a step's shapes, never from its contents.

A row is one query head of one token. A sequence that brings few rows (decoding, or checking a draft)
is bound by memory and gets narrow tiles. One that brings many is bound by arithmetic and gets wide
ones. A step that may hold both launches the kernel twice, and each launch picks out its own
sequences on the device. So a recorded step is right for any batch that fits its tensors.

Sizes here count the work of one KV head; the grid repeats it for each.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_kernels.cuda.chip import HOPPER, Chip
from tokenloom_kernels.operands import KVLayer, PagedBatch

SMALL_HEAD, USUAL_HEAD, LARGE_HEAD = 64, 128, 256
# With `--exact`, runs of this many key tiles are dealt to the splits in turn, by position alone.
EXACT_RUN, EXACT_SPLITS = 16, 8
FEW_ROWS = 32  # up to here, reading the keys once for each narrow tile beats filling a wide one with padding


class Tiling(NamedTuple):
    rows: int  # in a query tile
    keys: int  # in a key tile
    warps: int
    stages: int  # of the loop's pipeline, which the table lookup and the loads that follow it share
    occupancy: int  # programs wanted for each multiprocessor
    split_tiles: int  # key tiles that make one more split worth its trip through memory


# Chosen from the compiler's output (no spills, two key tiles in flight), not from timings.
NARROW = Tiling(rows=16, keys=64, warps=4, stages=5, occupancy=4, split_tiles=2)
WIDE = Tiling(rows=64, keys=32, warps=4, stages=5, occupancy=2, split_tiles=16)
# Hopper's tensor cores read keys and values straight from shared memory, which frees the registers for
# a larger tile. With small heads two programs fit a processor, and one's softmax hides the other's product.
WIDE_HOPPER = Tiling(rows=128, keys=64, warps=8, stages=5, occupancy=1, split_tiles=8)
WIDE_HOPPER_SMALL_HEAD = WIDE_HOPPER._replace(warps=4, occupancy=2)
# Larger heads take fewer keys at a time, so that two tiles still fit a consumer card's 99 KB of shared
# memory, and fewer rows, so that their sums fit the registers. At 512 a wide tile has room for only one.
NARROW_256 = Tiling(rows=16, keys=32, warps=4, stages=5, occupancy=2, split_tiles=2)
WIDE_256 = Tiling(rows=32, keys=32, warps=4, stages=5, occupancy=2, split_tiles=8)
WIDE_256_HOPPER = WIDE_HOPPER._replace(keys=32, split_tiles=16)
NARROW_512 = Tiling(rows=16, keys=16, warps=4, stages=5, occupancy=2, split_tiles=4)
WIDE_512 = Tiling(rows=32, keys=32, warps=8, stages=3, occupancy=1, split_tiles=8)
WIDE_512_HOPPER = WIDE_512._replace(stages=5)
# A full-precision product runs without tensor cores, and holds its operands in registers.
FP32 = Tiling(rows=16, keys=16, warps=8, stages=3, occupancy=4, split_tiles=8)


def choose_tilings(chip: Chip, dtype: torch.dtype, head_size: int, exact: bool) -> tuple[Tiling, Tiling]:
    """The narrow one and the wide one."""
    if dtype == torch.float32:
        return FP32, FP32
    # With `--exact` the wide one decodes too, and Hopper's largest tiles would be nearly all padding.
    roomy = chip.capability == HOPPER and not exact
    if head_size > LARGE_HEAD:
        return NARROW_512, WIDE_512_HOPPER if chip.capability == HOPPER else WIDE_512
    if head_size > USUAL_HEAD:
        return NARROW_256, WIDE_256_HOPPER if roomy else WIDE_256
    if not roomy:
        return NARROW, WIDE
    return NARROW, WIDE_HOPPER_SMALL_HEAD if head_size <= SMALL_HEAD else WIDE_HOPPER


class Launch(NamedTuple):
    tiling: Tiling
    fewest: int  # it serves the sequences that bring from `fewest` to `most` tokens
    most: int
    query_tiles: int  # those sequences fill no more than this
    budget: int  # programs to share among the query tiles that get split; 0 splits none
    pieces: int  # the most that they leave for the merge
    exact: bool = False


def plan_launches(q: Tensor, kv: KVLayer, batch: PagedBatch, chip: Chip, exact: bool) -> list[Launch]:
    """Launches that between them serve every sequence once."""
    _, kv_heads, _, head_size = kv.keys.shape
    tokens, sequences = q.shape[0], batch.lengths.shape[0]
    group = q.shape[1] // (kv_heads * head_size)
    narrow, wide = choose_tilings(chip, q.dtype, head_size, exact)

    def launch(tiling: Tiling, fewest: int, most: int) -> Launch:
        served = min(sequences, tokens // fewest)
        # Two bounds: every sequence is the longest allowed, or each ends in a tile that is partly empty.
        query_tiles = min(
            served * ceil_div(most * group, tiling.rows), tokens * group // tiling.rows + served
        )
        if exact:
            return Launch(
                tiling,
                fewest,
                most,
                query_tiles,
                query_tiles * (EXACT_SPLITS - 1),
                tokens * EXACT_SPLITS,
                True,
            )
        budget = chip.processors * tiling.occupancy // kv_heads
        if sequences == 1 and budget < 2 * query_tiles:
            budget = 0  # it fills the GPU as it is, and saying so here saves launching the merge
        # Only programs paid for by the budget leave pieces, and each leaves one tile of rows.
        return Launch(tiling, fewest, most, query_tiles, budget, ceil_div(budget * tiling.rows, group))

    if exact:  # one tiling, since the order of sums follows it
        return [launch(wide, 1, batch.max_queries)]
    few = max(1, FEW_ROWS // group)
    if batch.max_queries <= few:
        return [launch(narrow, 1, batch.max_queries)]
    if sequences == 1:
        return [launch(wide, 1, batch.max_queries)]
    return [launch(wide, few + 1, batch.max_queries), launch(narrow, 1, few)]


def ceil_div(a: int, b: int) -> int:
    """`triton.cdiv` without its wrapper, which costs microseconds a call on the host."""
    return -(-a // b)
