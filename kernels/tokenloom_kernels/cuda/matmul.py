"""y = x W^T + b with an order of sums that no batch changes, for `--exact`, int8 and block formats.

A matrix with few outputs gives one row too few programs to fill the card, so its inputs are cut into parts
that are summed apart. cuBLAS does that too, but chooses the cut by the number of rows. Here it follows from
the matrix alone. With few rows each part gets a program, and a second kernel adds the parts up. With many,
one program takes the parts in turn. Both do the same additions in the same order.

The product is computed transposed, as W x^T. The weights then fill the long side of the tensor cores'
tile, so one row and a thousand use the same instruction.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_kernels import int8
from tokenloom_kernels.cuda.attention_plan import ceil_div
from tokenloom_kernels.cuda.block_layout import BlockLayout, layout_of
from tokenloom_kernels.cuda.block_weights import block_weights
from tokenloom_kernels.cuda.chip import HOPPER, Chip
from tokenloom_kernels.cuda.matrices import ALIGNED_OUTPUTS
from tokenloom_kernels.cuda.wgmma import finished
from tokenloom_kernels.operands import Matrix

GROUP = tl.constexpr(int8.GROUP)
COLUMNS = tl.constexpr(512)  # of a row, whose parts one program adds up
LEAST_PART = 512  # inputs: a shorter part would end before its pipeline had filled
FEW_ROWS = 256  # more fill the card as it is, and their parts would crowd its cache


class Tile(NamedTuple):
    outputs: int
    rows: int
    inputs: int
    warps: int
    stages: int
    registers: int = 255  # left alone, the assembler spills to fit more programs than shared memory allows


class Tiling(NamedTuple):
    """A tile for each number of rows. All add their inputs in the same order, with the same instruction."""

    few: Tile  # its inputs are a multiple of the others'
    some: Tile
    many: Tile
    fp32: Tile
    programs: int  # that one row should have
    equal_parts: bool  # or else the last may be short


# A few rows are bound by memory: many programs, each with many loads in flight.
PLAIN = Tiling(
    few=Tile(outputs=64, rows=16, inputs=64, warps=4, stages=8),
    some=Tile(outputs=64, rows=64, inputs=64, warps=4, stages=5),
    many=Tile(outputs=128, rows=128, inputs=64, warps=8, stages=4),
    fp32=Tile(outputs=64, rows=16, inputs=16, warps=4, stages=3),
    programs=256,  # two for each processor of a large card
    equal_parts=True,
)
# Long tiles spread the cost of a round over many weights. While one program unpacks, others must multiply.
BLOCKS = Tiling(
    few=Tile(outputs=64, rows=16, inputs=256, warps=4, stages=3, registers=128),
    some=Tile(outputs=64, rows=64, inputs=128, warps=4, stages=3),
    many=Tile(outputs=128, rows=128, inputs=128, warps=8, stages=3),
    fp32=Tile(outputs=16, rows=16, inputs=128, warps=8, stages=2),
    programs=512,  # four for each processor, which is as many as its registers hold at once
    equal_parts=False,  # 11,008 inputs, a common width, are a prime number of these tiles
)

# No matrix with this many is cut into parts.
UNCUT_OUTPUTS = (PLAIN.programs // 2 + 1) * PLAIN.few.outputs


def choose_tiling(layout: BlockLayout | None, chip: Chip) -> Tiling:
    if layout is None:
        return PLAIN
    few, many = BLOCKS.few, BLOCKS.many
    if layout.low.bits == 8:  # shared memory holds fewer of these programs, so each may have more registers
        few = few._replace(registers=many.registers)
    if chip.capability != HOPPER:  # whose largest tile is too large for other cards' shared memory
        many = many._replace(rows=64)
    return BLOCKS._replace(few=few, many=many)


def choose_tile(rows: int, dtype: torch.dtype, tiling: Tiling) -> Tile:
    if dtype == torch.float32:
        return tiling.fp32
    return tiling.few if rows <= tiling.few.rows else tiling.some if rows <= FEW_ROWS else tiling.many


def count_parts(outputs: int, inputs: int, tiling: Tiling = PLAIN) -> int:
    """How many parts a sum is cut into. Each is a whole number of tiles in every dtype."""
    if outputs >= UNCUT_OUTPUTS:
        return 1
    most = min(tiling.programs // ceil_div(outputs, tiling.few.outputs), inputs // LEAST_PART)
    tiles = ceil_div(inputs, tiling.few.inputs)
    if not tiling.equal_parts:
        return ceil_div(tiles, ceil_div(tiles, max(most, 1)))
    return next((parts for parts in range(most, 1, -1) if tiles % parts == 0), 1)


def linear(x: Tensor, matrix: Matrix, chip: Chip, dtype: torch.dtype) -> Tensor:
    """[rows, padded outputs], in `dtype`."""
    rows, width = x.shape[0], matrix.outputs + -matrix.outputs % ALIGNED_OUTPUTS
    layout = layout_of(matrix, chip)
    tiling = choose_tiling(layout, chip)
    tile, parts = choose_tile(rows, x.dtype, tiling), count_parts(matrix.outputs, matrix.inputs, tiling)
    part = ceil_div(matrix.inputs, parts * tiling.few.inputs) * tiling.few.inputs
    shares = parts if rows <= FEW_ROWS else 1  # programs that share one sum
    out = x.new_empty(rows, width, dtype=dtype)
    sums = out if shares == 1 else x.new_empty(shares, rows, width, dtype=torch.float32)
    # Programs that share weights are neighbours, so the weights come from memory once.
    _linear[ceil_div(rows, tile.rows), ceil_div(width, tile.outputs), shares](
        x,
        matrix.data,
        matrix.scales,
        matrix.bias if shares == 1 else None,
        sums,
        rows,
        matrix.outputs,
        width,
        x.stride(0),
        INPUTS=matrix.inputs,
        STORED=matrix.data.shape[1],
        LAYOUT=layout,
        PART=part,
        WHOLE_TILES=parts * part == matrix.inputs,
        OWN_PARTS=parts // shares,
        TILE_OUTPUTS=tile.outputs,
        TILE_ROWS=tile.rows,
        TILE_INPUTS=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
    if shares > 1:
        _add_parts[rows, ceil_div(width, COLUMNS.value)](sums, matrix.bias, out, matrix.outputs, width, parts)
    return out


@triton.jit(do_not_specialize=["rows", "outputs"])
def _linear(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    outputs: tl.int32,
    width: tl.int32,
    stride: tl.int32,
    INPUTS: tl.constexpr,
    STORED: tl.constexpr,  # inputs in a row of the weights
    LAYOUT: tl.constexpr,  # of weights in a block format, which don't lie in rows
    PART: tl.constexpr,  # inputs in a part
    WHOLE_TILES: tl.constexpr,  # the last part ends where the inputs do
    OWN_PARTS: tl.constexpr,  # that one program sums: one, or all
    TILE_OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """One program for a tile of rows and outputs, and a share of the inputs. out is [shares, rows, width]."""
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[None, :]
    first, share = tl.program_id(1) * TILE_OUTPUTS, tl.program_id(2)
    total = tile_product(
        x + tl.minimum(row, rows - 1) * stride,  # past the edge, the last row is read again
        row < rows,
        weights,
        scales,
        bias,
        first,
        outputs - 1,
        share,
        INPUTS,
        STORED,
        LAYOUT,
        PART,
        WHOLE_TILES,
        OWN_PARTS,
        TILE_OUTPUTS,
        TILE_INPUTS,
    )
    output = (first + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)[:, None]
    tl.store(out + (share * rows + row) * width + output, total, (row < rows) & (output < width))


@triton.jit
def tile_product(
    x_rows: tl.tensor,  # [1, rows]: where each row of x begins. All may be read.
    real_rows: tl.tensor,  # [1, rows]: those whose sums are wanted
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    first: tl.tensor,  # the tile's first output
    last: tl.tensor,  # the last output that may be read
    share: tl.tensor,  # the first part to be summed
    INPUTS: tl.constexpr,
    STORED: tl.constexpr,
    LAYOUT: tl.constexpr,
    PART: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    OWN_PARTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """[TILE_OUTPUTS, rows]: one tile of W x^T + b, in any format. The constants are those of `_linear`.

    Order of sums: fp32. A part starts from zero and takes its inputs in rising order. The parts are added
    from the first to the last, and then the bias.
    """
    TILE_ROWS: tl.constexpr = x_rows.shape[1]
    lanes = tl.arange(0, TILE_INPUTS)
    # Past the edge, the last output is read again, and nobody uses the result.
    w_rows = tl.minimum((first + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)[:, None], last)
    w_cells = weights + w_rows * STORED + lanes[None, :]
    x_cells = x_rows + lanes[:, None]
    part = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    total = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    part_end = PART  # dividing by PART in each round would spill registers on some cards
    for offset in range(0, OWN_PARTS * PART, TILE_INPUTS):  # one loop, so that its pipeline fills once
        start = share * PART + offset
        if LAYOUT is not None:  # a tile of x is as large as the weights', so its spare rows aren't read
            corner = (weights, first, last, start, WHOLE_TILES)
            w = block_weights(corner, LAYOUT, TILE_OUTPUTS, TILE_INPUTS, x_rows.dtype.element_ty)
            real = real_rows if WHOLE_TILES else real_rows & (start + lanes[:, None] < INPUTS)
            some = tl.load(x_cells + start, real, other=0.0)
        elif WHOLE_TILES:
            w, some = tl.load(w_cells + start), tl.load(x_cells + start)
        else:
            w = tl.load(w_cells + start, start + lanes[None, :] < INPUTS, other=0)
            some = tl.load(x_cells + start, start + lanes[:, None] < INPUTS, other=0.0)
        if scales is not None:  # a tile's inputs lie within one group
            w = w.to(some.dtype) * tl.load(scales + w_rows * (STORED // GROUP) + start // GROUP)
        part = tl.dot(w, some, part, input_precision="ieee")
        if scales is not None or LAYOUT is not None:
            part = finished(part)
        if OWN_PARTS > 1 and offset + TILE_INPUTS == part_end:
            total, part_end = total + part, part_end + PART
            part = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    if OWN_PARTS == 1:
        total = part
    if bias is not None:
        total += tl.load(bias + w_rows).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["outputs"])
def _add_parts(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    outputs: tl.int32,
    width: tl.int32,
    PARTS: tl.constexpr,
) -> None:
    """parts is [PARTS, rows, width] fp32. It ends the sum as `_linear` would have."""
    row, rows = tl.program_id(0), tl.num_programs(0)
    at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (part * rows + row) * width + at, at < width, other=0.0)
    if bias is not None:
        total += tl.load(bias + at, at < outputs, other=0.0).to(tl.float32)
    tl.store(out + row * width + at, total, at < width)
