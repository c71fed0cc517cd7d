"""y = x W^T + b for every block format, in one kernel.

x is rounded to bytes (`activations.py`). A task then takes a panel of W a chunk at a time: it expands the
chunk to bytes in the cache (`expanding.py`), and runs every row of x over it. So the tiles know no format,
and unpacking is paid once however many rows there are.

Tile: up to TILE_ROWS rows by a strip, or by several strips when there are few rows.
Order of sums: a group's is exact. Then, in fp32, the bias and the groups from first to last, each with its
product of offsets straight after it.
"""

from collections.abc import Callable

import numpy as np

from tokenloom_kernels.cpu.blocks.activations import GROUP_WORDS, START
from tokenloom_kernels.cpu.blocks.dots import HAS_SIGNED, HAS_UNSIGNED, add_group, add_quad
from tokenloom_kernels.cpu.blocks.expanding import LEVELS, OFFSETS, SCALES, expand_codes, expand_scales, sum_weights
from tokenloom_kernels.cpu.blocks.layout import CHUNK, Recipe
from tokenloom_kernels.cpu.forms import FORM, TILE_ROWS
from tokenloom_kernels.cpu.matmul import PANEL, TASK_ROWS
from tokenloom_kernels.cpu.memory import Pointer, kernel, pointer, prefetch
from tokenloom_kernels.cpu.tile import fill_tile
from tokenloom_kernels.cpu.vector import LANES, load, splat, store
from typing import NamedTuple
from tokenloom_kernels.cpu.instruction import Floats, Ints, Bytes, Words

import os
AHEAD = int(os.environ.get("AHEAD", 1))
SHARE = int(os.environ.get("SHARE", 10))


class BlockLinear(NamedTuple):
    kernel: int
    panels: int
    x: Ints
    x_stride: int
    weights: Bytes
    inputs: int
    bias: Floats
    out: Floats
    out_stride: int
    threads: int
    recipe: Words


class Tile(NamedTuple):
    """Where a tile's rows of x and of the result begin, for one chunk."""

    quads: Pointer
    numbers: Pointer  # the scale, offset and start of each group
    x_stride: int
    out: Pointer
    out_stride: int


def tile_product(rows: int, signed: bool) -> Callable[..., None]:
    columns = FORM.tile_columns(rows, PANEL)

    @kernel
    def product(tile: Tile, scratch: Pointer, groups: int, quads: int, has_offsets: bool, ahead: Pointer, pace: int) -> None:
        for column in range(0, PANEL, columns):
            x, numbers, w = tile.quads, tile.numbers, scratch + (LEVELS + column)
            for group in range(groups):
                sums = fill_tile(numbers + START, tile.x_stride, rows, columns)
                for _ in range(quads // 4):
                    for quad in range(4):
                        prefetch(ahead)
                        ahead = ahead + pace
                        sums = add_quad(sums, x + quad, tile.x_stride, w + quad * PANEL, signed)
                    x, w = x + 4, w + 4 * PANEL
                out, scales = tile.out + column, scratch + (SCALES + group * PANEL + column)
                if has_offsets:
                    add_group(out, tile.out_stride, sums, numbers, tile.x_stride, scales, scales + (OFFSETS - SCALES), signed)
                else:
                    add_group(out, tile.out_stride, sums, numbers, tile.x_stride, scales, None, signed)
                numbers = numbers + GROUP_WORDS

    return product


def any_height(signed: bool) -> Callable[..., None]:
    product_1, product_2, product_3, product_4, product_5, product_6 = (tile_product(rows, signed) for rows in range(1, TILE_ROWS + 1))

    @kernel
    def product(height: int, tile: Tile, scratch: Pointer, groups: int, quads: int, has_offsets: bool, ahead: Pointer, pace: int) -> None:
        if height == 1:
            product_1(tile, scratch, groups, quads, has_offsets, ahead, pace * (FORM_1) // PANEL)
        elif height == 2:
            product_2(tile, scratch, groups, quads, has_offsets, ahead, pace * (FORM_2) // PANEL)
        elif height == 3:
            product_3(tile, scratch, groups, quads, has_offsets, ahead, pace * (FORM_3) // PANEL)
        elif height == 4:
            product_4(tile, scratch, groups, quads, has_offsets, ahead, pace * (FORM_4) // PANEL)
        elif height == 5:
            product_5(tile, scratch, groups, quads, has_offsets, ahead, pace * (FORM_5) // PANEL)
        else:
            product_6(tile, scratch, groups, quads, has_offsets, ahead, pace * (FORM_6) // PANEL)

    return product

FORM_1, FORM_2, FORM_3, FORM_4, FORM_5, FORM_6 = (FORM.tile_columns(rows, PANEL) for rows in range(1, 7))
unsigned_product, signed_product = any_height(False), any_height(True)


@kernel
def multiply(recipe: Recipe, height: int, tile: Tile, scratch: Pointer, groups: int, has_offsets: bool, ahead: Pointer, pace: int) -> None:
    if HAS_UNSIGNED:  # noqa: SIM102 (Numba drops a branch only if its whole test is a constant)
        if not recipe.signed:
            unsigned_product(height, tile, scratch, groups, recipe.group // 4, has_offsets, ahead, pace)
    if HAS_SIGNED:  # noqa: SIM102
        if recipe.signed:
            signed_product(height, tile, scratch, groups, recipe.group // 4, has_offsets, ahead, pace)


@kernel
def linear(op: BlockLinear, recipe: Recipe, rows: int, task: int, scratch: Pointer) -> None:
    band, panel = divmod(task, op.panels)
    bands = (rows + TASK_ROWS - 1) // TASK_ROWS
    all_tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    first, last = all_tiles * band // bands, all_tiles * (band + 1) // bands
    out = op.out + panel * PANEL
    for row in range(rows * first // all_tiles, rows * last // all_tiles):
        for at in range(0, PANEL, LANES):
            store(out + (row * op.out_stride + at), load(op.bias + (panel * PANEL + at)))
    has_offsets = bool(recipe.has_minimums or recipe.centres_x)
    panel_bytes = op.inputs * recipe.chunk_bytes // CHUNK
    lines = recipe.chunk_bytes // 64
    early = (lines * SHARE // 16 if all_tiles == 1 else 0) * 64 // (CHUNK // 4)
    late = (recipe.chunk_bytes - early * (CHUNK // 4)) // (last - first)
    for start in range(0, op.inputs, CHUNK):
        inputs, at = min(CHUNK, op.inputs - start), start // CHUNK * recipe.chunk_bytes
        chunk, groups = op.weights + (panel * panel_bytes + at), inputs // recipe.group
        ahead = chunk + AHEAD * recipe.chunk_bytes
        if at + AHEAD * recipe.chunk_bytes >= panel_bytes:
            ahead = ahead + (op.threads - 1) * panel_bytes
        expand_codes(recipe, chunk, inputs, scratch, ahead, early)
        expand_scales(recipe, chunk, groups, scratch)
        if recipe.centres_x:
            sum_weights(recipe, scratch, groups)
        ahead = ahead + early * (CHUNK // 4)
        for tile in range(first, last):
            row = rows * tile // all_tiles
            height, x = rows * (tile + 1) // all_tiles - row, op.x + row * op.x_stride
            numbers = pointer(x, np.float32(0)) + (op.inputs // 4 + start // recipe.group * GROUP_WORDS)
            where = Tile(x + start // 4, numbers, op.x_stride, out + row * op.out_stride, op.out_stride)
            multiply(recipe, height, where, scratch, groups, has_offsets, ahead + (tile - first) * late, late // (CHUNK // 4) + 1)
