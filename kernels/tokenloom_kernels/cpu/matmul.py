"""y = x W^T + b, where nearly all of the time goes.

Layout: W is cut into strips of STRIP outputs, each stored input by input, so a product reads memory
straight through. In bf16 two neighbouring inputs share a 32-bit lane: [strips, inputs / 2, STRIP, 2].
Tile: up to TILE_ROWS rows of x by a strip, or by several strips when there are few rows.
Order of sums: the bias, then the inputs from first to last, in fp32.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from tokenloom_kernels.cpu.forms import FORM, TILE_ROWS
from tokenloom_kernels.cpu.instruction import Floats, Ints, Packed, Stored
from tokenloom_kernels.cpu.memory import (
    BF16,
    BF16_PAIR,
    CACHE_LINE,
    FP32,
    I64,
    Arena,
    Pointer,
    item_bytes,
    kernel,
    named_for,
    prefetch,
    round_up,
)
from tokenloom_kernels.cpu.tile import STRIP, add_outer, load_tile, store_tile
from tokenloom_kernels.cpu.vector import load_one
from tokenloom_kernels.formats import FLOAT
from tokenloom_kernels.operands import Matrix

PANEL = 64  # outputs in a task
TASK_ROWS = 16 * TILE_ROWS
SLAB_WEIGHTS = 6 << 20  # few large copies, since a reader waits for the interpreter lock after each
LOOKAHEAD = 16  # steps


def pack(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, arena: Arena) -> Matrix:
    outputs, inputs = weight.shape
    lane = 2 if dtype == torch.bfloat16 else 1
    tall, wide = round_up(outputs, PANEL), round_up(inputs, lane)
    data = arena.take(tall * wide * dtype.itemsize).view(dtype).view(tall // STRIP, wide // lane, STRIP, lane)
    # A slab at a time, so that no second copy of a large matrix is ever held.
    rows = round_up(SLAB_WEIGHTS // inputs + 1, PANEL)
    for start in range(0, outputs, rows):
        slab = weight[start : start + rows].to(dtype)
        if any(padding := (0, wide - inputs, 0, -len(slab) % PANEL)):  # padding by nothing would still copy
            slab = torch.nn.functional.pad(slab, padding)
        strips = slab.contiguous().view(torch.int32 if lane == 2 else dtype).unflatten(0, (-1, STRIP)).mT
        data[start // STRIP :][: len(strips)].view(strips.dtype)[..., 0].copy_(strips)
    return Matrix(FLOAT, data, padded_bias(bias, outputs), outputs, inputs)


def padded_bias(bias: Tensor | None, outputs: int) -> Tensor:
    padded = torch.zeros(round_up(outputs, PANEL))
    if bias is not None:
        padded[:outputs] = bias
    return padded


def unpack(matrix: Matrix) -> Tensor:
    return matrix.data.transpose(1, 2).flatten(2).flatten(0, 1)[: matrix.outputs, : matrix.inputs]


class Linear(NamedTuple):
    x: Annotated[Any, lambda stored: BF16_PAIR if stored == BF16 and FORM.bf16_dot else FP32]
    x_stride: int
    weights: Packed
    steps: int  # along the inputs: one for each lane of a strip's column
    panels: int
    bias: Floats
    out: Floats
    out_stride: int
    threads: int


@intrinsic
def values_a_step(typing: Any, x: Any, w: Any) -> Any:
    return types.int64(x, w), lambda *_: I64(2 if w.dtype == BF16_PAIR and x.dtype == FP32 else 1)


@kernel
def prefetch_step(w: Pointer, columns: int, strip_size: int) -> None:
    for strip in range(columns // STRIP):
        for line in range(0, STRIP, CACHE_LINE // item_bytes(w)):
            prefetch(w + (strip * strip_size + line))


def panel_product(rows: int) -> Callable[..., None]:
    columns = FORM.tile_columns(rows, PANEL)

    @kernel
    @named_for(rows)
    def product(op: Linear, row: int, panel: int, ahead: Pointer, pace: int) -> None:
        """`rows` rows of one panel. Meanwhile it prefetches from `ahead`, `pace` values a step."""
        x, strip_size = op.x + row * op.x_stride, op.steps * STRIP
        for column in range(0, PANEL, columns):
            output = panel * PANEL + column
            w, next_w = op.weights + output * op.steps, ahead + column * op.steps
            sums = load_tile(op.bias + output, 0, rows, columns)
            for step in range(op.steps):
                prefetch_step(next_w + step * pace, columns, strip_size)
                sums = add_outer(
                    sums, x + step * values_a_step(x, w), op.x_stride, w + step * STRIP, strip_size
                )
            store_tile(op.out + (row * op.out_stride + output), op.out_stride, sums)

    return product


@kernel
def linear_tasks(panels: int, rows: int) -> int:
    return panels * ((rows + TASK_ROWS - 1) // TASK_ROWS)


def by_panels(product_of: Callable[[int], Callable[..., None]]) -> Callable[..., None]:
    """Makes a task's kernel out of one product for each height of tile."""
    product_1, product_2, product_3, product_4, product_5, product_6 = map(
        product_of, range(1, TILE_ROWS + 1)
    )

    @kernel
    def linear(op: Linear, rows: int, task: int) -> None:
        band, panel = divmod(task, op.panels)
        bands = (rows + TASK_ROWS - 1) // TASK_ROWS
        # Rows are shared out evenly in whole tiles: seven make tiles of three and four, not six and one.
        all_tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        first, last = all_tiles * band // bands, all_tiles * (band + 1) // bands
        panel_size = PANEL * op.steps
        for tile in range(first, last):
            row = rows * tile // all_tiles
            height = rows * (tile + 1) // all_tiles - row
            if all_tiles == 1:
                ahead, pace = op.weights + (panel * panel_size + LOOKAHEAD * STRIP), STRIP
            else:
                # The panel is read from memory once and from cache after that. So that memory isn't
                # idle meanwhile, each tile fetches its share of the panel that this thread should get next.
                share = (tile - first) * op.steps * STRIP // (last - first)
                ahead = op.weights + ((panel + op.threads) * panel_size + share)
                pace = (STRIP + last - first - 1) // (last - first)
            if height == 1:
                product_1(op, row, panel, ahead, pace)
            elif height == 2:
                product_2(op, row, panel, ahead, pace)
            elif height == 3:
                product_3(op, row, panel, ahead, pace)
            elif height == 4:
                product_4(op, row, panel, ahead, pace)
            elif height == 5:
                product_5(op, row, panel, ahead, pace)
            else:
                product_6(op, row, panel, ahead, pace)

    return linear


linear = by_panels(panel_product)


class Embed(NamedTuple):
    table: Stored
    steps: int
    lane: int  # inputs that share a lane
    ids: Ints
    out: Floats
    out_stride: int


@kernel
def embed(op: Embed, row: int) -> None:
    """Picks one output's weights out of the packed layout, so that a tied head needs no second copy."""
    strip, column = divmod(np.int64(op.ids[row]), STRIP)
    source, out = op.table + (strip * op.steps * STRIP + column) * op.lane, op.out + row * op.out_stride
    for step in range(op.steps):
        for part in range(op.lane):
            out[step * op.lane + part] = load_one(source + (step * STRIP * op.lane + part))
