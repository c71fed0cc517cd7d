"""Multiplies each row by its own expert's matrix, in one launch, with the tile loop of `matmul.py`.

The rows are sorted by expert (see `routing.py`), and each expert's are cut into tiles. The host doesn't know
how many each has, so it launches for the most tiles that there can be. A program finds its own from the
experts' first rows, and those that are left over end at once. An expert with no rows gets no program.

No sum is cut into parts, as a lone matrix's may be. A token's experts run side by side, and between them
they fill the card: at Qwen3-30B-A3B's shape, one token has 192 programs on the way up and 256 on the way
down. So a row's sum is the same in every tile, and its bits don't depend on the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.block_layout import layout_of
from tokenloom_kernels.cuda.chip import Chip
from tokenloom_kernels.cuda.matmul import Tile, Tiling, choose_tiling, tile_product
from tokenloom_kernels.operands import STACK_ALIGNMENT, Routes, Stack

ALIGNMENT = tl.constexpr(STACK_ALIGNMENT)
CENSUS = tl.constexpr(128)  # experts whose tiles a program counts at once


def choose_tile(rows: int, experts: int, dtype: torch.dtype, tiling: Tiling) -> Tile:
    """The smallest that holds an average expert's rows."""
    if dtype == torch.float32:
        return tiling.fp32
    return next((tile for tile in (tiling.few, tiling.some) if rows <= experts * tile.rows), tiling.many)


def most_tiles(rows: int, experts: int, tile: Tile) -> int:
    """An expert's first tile may hold one row, and each further tile takes a full one before it."""
    awake = min(rows, experts)
    return awake + (rows - awake) // tile.rows


def routed_linear(x: Tensor, stack: Stack, routes: Routes, by_token: bool, chip: Chip) -> Tensor:
    """[rows, stack.stride]. The rows that no expert owns are left unwritten."""
    rows, matrix = routes.sources.shape[0], stack.matrix
    layout = layout_of(matrix, chip)
    tiling = choose_tiling(layout, chip)
    tile = choose_tile(rows, stack.experts, x.dtype, tiling)
    out = x.new_empty(rows, stack.stride)
    _routed_linear[(most_tiles(rows, stack.experts, tile) * ceil_div(stack.stride, tile.outputs),)](
        x,
        matrix.data,
        matrix.scales,
        matrix.bias,
        out,
        routes.starts,
        routes.sources if by_token else None,
        stack.experts,
        stack.stride // STACK_ALIGNMENT,
        x.stride(0),
        INPUTS=matrix.inputs,
        STORED=matrix.data.shape[1],
        LAYOUT=layout,
        PADDED_INPUTS=matrix.inputs + -matrix.inputs % tiling.few.inputs,
        TILE_OUTPUTS=tile.outputs,
        TILE_ROWS=tile.rows,
        TILE_INPUTS=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
    return out


@triton.jit(do_not_specialize=["experts", "strips"])
def _routed_linear(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    experts: tl.int32,
    strips: tl.int32,  # of ALIGNMENT outputs, in one expert
    stride: tl.int32,
    INPUTS: tl.constexpr,
    STORED: tl.constexpr,
    LAYOUT: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """One program for a tile of one expert's rows and outputs. With `sources`, x has a row for each token.

    An expert's programs are neighbours, so its weights and its rows each come from memory once.

    Order of sums: fp32, the inputs in rising order, and then the bias.
    """
    width = strips * ALIGNMENT
    across = tl.cdiv(width, TILE_OUTPUTS)
    expert, own_tile = _find_expert(starts, experts, tl.program_id(0) // across, TILE_ROWS)
    if expert >= experts:  # the grid is an upper bound
        return
    row = tl.load(starts + expert) + own_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]
    end = tl.load(starts + expert + 1)
    source = tl.minimum(row, end - 1)  # past the edge, the last row is read again
    if sources is not None:
        source = tl.load(sources + source)
    first = tl.program_id(0) % across * TILE_OUTPUTS
    total = tile_product(
        x + source.to(tl.int64) * stride,
        row < end,
        weights,
        scales,
        bias,
        expert * width + first,
        expert * width + width - 1,
        share=0,
        INPUTS=INPUTS,
        STORED=STORED,
        LAYOUT=LAYOUT,
        PART=PADDED_INPUTS,
        WHOLE_TILES=PADDED_INPUTS == INPUTS,
        OWN_PARTS=1,
        TILE_OUTPUTS=TILE_OUTPUTS,
        TILE_INPUTS=TILE_INPUTS,
    )
    output = first + tl.arange(0, TILE_OUTPUTS)[:, None]
    tl.store(out + row.to(tl.int64) * width + output, total, (row < end) & (output < width))


@triton.jit
def _find_expert(
    starts: tl.tensor, experts: tl.tensor, tile: tl.tensor, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Whose tile of rows this is, and its number among that expert's. A spare one's is `experts` or more."""
    expert, counted = 0, 0
    while (expert == counted) & (counted < experts):  # so far, every expert's tiles come before this one
        index = counted + tl.arange(0, CENSUS)
        listed = index < experts
        rows = tl.load(starts + index + 1, listed, other=0) - tl.load(starts + index, listed, other=0)
        tiles = tl.cdiv(rows, TILE_ROWS)
        earlier = tl.cumsum(tiles, 0) <= tile
        expert += tl.sum(earlier.to(tl.int32))
        tile -= tl.sum(tl.where(earlier, tiles, 0))
        counted += CENSUS
    return expert, tile
