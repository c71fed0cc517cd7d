"""y = x W^T + b with an order of sums that no batch changes, for `--exact` and for int8.

cuBLAS picks its algorithm by the number of rows, and splits the inputs among programs when there are
few. Here one program sums an output from its first input to its last, whatever the tile.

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
from tokenloom_kernels.operands import Matrix

GROUP = tl.constexpr(int8.GROUP)


class Tile(NamedTuple):
    outputs: int
    rows: int
    inputs: int  # the same in every tile of a dtype
    warps: int
    stages: int


# A few rows are bound by memory: many programs, each with many loads in flight.
FEW = Tile(outputs=64, rows=16, inputs=64, warps=4, stages=8)
SOME = Tile(outputs=64, rows=64, inputs=64, warps=4, stages=5)
MANY = Tile(outputs=128, rows=128, inputs=64, warps=8, stages=4)
FP32 = Tile(outputs=64, rows=16, inputs=16, warps=4, stages=3)


def choose_tile(rows: int, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return FP32
    return FEW if rows <= FEW.rows else SOME if rows <= 2 * MANY.rows else MANY


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    """[rows, padded outputs]"""
    rows, outputs = x.shape[0], matrix.data.shape[0]
    tile, out = choose_tile(rows, x.dtype), x.new_empty(rows, outputs)
    # Programs that share weights are neighbours, so the weights come from memory once.
    _linear[ceil_div(rows, tile.rows), ceil_div(outputs, tile.outputs)](
        x,
        matrix.data,
        matrix.scales,
        matrix.bias,
        out,
        rows,
        outputs,
        x.stride(0),
        INPUTS=matrix.inputs,
        STORED=matrix.data.shape[1],
        TILE_OUTPUTS=tile.outputs,
        TILE_ROWS=tile.rows,
        TILE_INPUTS=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=255,  # left alone, the assembler spills to fit more programs than shared memory allows
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    outputs: tl.int32,
    stride: tl.int32,
    INPUTS: tl.constexpr,
    STORED: tl.constexpr,  # inputs in a row of the weights
    TILE_OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[None, :]
    output = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)[:, None]
    lanes = tl.arange(0, TILE_INPUTS)
    # Past the edge, the last row or output is read again and never stored.
    w_rows = tl.minimum(output, outputs - 1)
    w_cells = weights + w_rows * STORED + lanes[None, :]
    x_cells = x + tl.minimum(row, rows - 1) * stride + lanes[:, None]
    sums = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        if INPUTS % TILE_INPUTS == 0:
            w, some = tl.load(w_cells + start), tl.load(x_cells + start)
        else:
            w = tl.load(w_cells + start, start + lanes[None, :] < INPUTS, other=0)
            some = tl.load(x_cells + start, start + lanes[:, None] < INPUTS, other=0.0)
        if scales is not None:  # a tile's inputs lie within one group
            w = w.to(some.dtype) * tl.load(scales + w_rows * (STORED // GROUP) + start // GROUP)
        sums = tl.dot(w, some, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + output, output < outputs, other=0.0).to(tl.float32)
    tl.store(out + row * outputs + output, sums, (row < rows) & (output < outputs))
