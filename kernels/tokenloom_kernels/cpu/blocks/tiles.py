"""A few rows of x times one chunk of a panel.

The weights come from one of two places. With many rows they were expanded beforehand, and are only loaded.
With few, storing them would take longer than all the arithmetic, so each quad is read straight into registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenloom_kernels.cpu.blocks.activations import GROUP_WORDS, START
from tokenloom_kernels.cpu.blocks.codes import read_quad
from tokenloom_kernels.cpu.blocks.dots import HAS_SIGNED, HAS_UNSIGNED, add_group, add_quad
from tokenloom_kernels.cpu.blocks.expanding import LEVELS, OFFSETS, SCALES, prefetch_for
from tokenloom_kernels.cpu.blocks.recipe import FINE_GROUP, LOOKED_UP, NIBBLES, TWO_PLANES, WHOLE_BYTES, Recipe
from tokenloom_kernels.cpu.forms import FORM, TILE_ROWS
from tokenloom_kernels.cpu.matmul import PANEL
from tokenloom_kernels.cpu.memory import Pointer, kernel, prefetch
from tokenloom_kernels.cpu.tile import fill_tile, load_tile

QUADS = FINE_GROUP // 4
DIRECT_ROWS = 6


class Work(NamedTuple):
    """What one tile does with one chunk."""

    quads: Pointer  # of its first row of x
    numbers: Pointer  # of that row's first group
    x_stride: int
    out: Pointer
    out_stride: int
    chunk: Pointer
    scratch: Pointer
    inputs: int
    ahead: Pointer  # it prefetches from here
    pace: int  # and moves on by so many bytes for each 64 weights


def tile_product(rows: int, signed: bool, direct: bool) -> Callable[..., None]:
    columns = FORM.tile_columns(rows, PANEL)

    @kernel
    def product(recipe: Recipe, work: Work) -> None:
        x, stride, ahead = work.quads, work.x_stride, work.ahead
        for column in range(0, PANEL, columns):
            codes, levels, out = work.chunk + 4 * column, work.scratch + (LEVELS + column), work.out + column
            group = 0
            for start in range(0, work.inputs // 4, recipe.group // 4):
                numbers, end = work.numbers + group * GROUP_WORDS, start + recipe.group // 4
                sums = fill_tile(numbers + START, stride, rows, columns)
                if not direct:
                    for first in range(start, end, QUADS):
                        ahead = prefetch_for(columns, ahead, QUADS * work.pace)
                        for step in range(QUADS):
                            quad = first + step
                            sums = add_quad(sums, x + quad, stride, load_tile(levels + quad * PANEL, 0, 1, columns), signed)
                elif recipe.reading == NIBBLES:
                    for quad in range(start, end):
                        ahead = prefetch_for(columns, ahead, work.pace)
                        sums = add_quad(sums, x + quad, stride, read_quad(recipe, codes, quad, columns, NIBBLES), signed)
                elif recipe.reading == LOOKED_UP:
                    for quad in range(start, end):
                        ahead = prefetch_for(columns, ahead, work.pace)
                        sums = add_quad(sums, x + quad, stride, read_quad(recipe, codes, quad, columns, LOOKED_UP), signed)
                elif recipe.reading == TWO_PLANES:
                    for quad in range(start, end):
                        ahead = prefetch_for(columns, ahead, work.pace)
                        sums = add_quad(sums, x + quad, stride, read_quad(recipe, codes, quad, columns, TWO_PLANES), signed)
                else:
                    for quad in range(start, end):
                        ahead = prefetch_for(columns, ahead, work.pace)
                        sums = add_quad(sums, x + quad, stride, read_quad(recipe, codes, quad, columns, WHOLE_BYTES), signed)
                scales = work.scratch + (SCALES + (group >> recipe.halved) * PANEL + column)
                if recipe.has_minimums:
                    add_group(out, work.out_stride, sums, numbers, stride, scales, scales + (OFFSETS - SCALES), signed)
                else:
                    add_group(out, work.out_stride, sums, numbers, stride, scales, None, signed)
                group += 1

    return product


def any_height(signed: bool, direct: bool) -> Callable[..., None]:
    product_1, product_2, product_3, product_4, product_5, product_6 = (tile_product(rows, signed, direct) for rows in range(1, TILE_ROWS + 1))

    @kernel
    def product(recipe: Recipe, work: Work, height: int) -> None:
        if height == 1:
            product_1(recipe, work)
        elif height == 2:
            product_2(recipe, work)
        elif height == 3:
            product_3(recipe, work)
        elif height == 4:
            product_4(recipe, work)
        elif height == 5:
            product_5(recipe, work)
        else:
            product_6(recipe, work)

    return product


def any_coding(direct: bool) -> Callable[..., None]:
    unsigned, signed = any_height(False, direct), any_height(True, direct)
    if not (HAS_SIGNED and HAS_UNSIGNED):
        return signed if HAS_SIGNED else unsigned

    @kernel
    def product(recipe: Recipe, work: Work, height: int) -> None:
        if recipe.signed:
            signed(recipe, work, height)
        else:
            unsigned(recipe, work, height)

    return product


multiply_direct, multiply_expanded = any_coding(direct=True), any_coding(direct=False)
