"""A few rows of x times one chunk of a panel.

The weights come from one of two places. With many rows they were expanded beforehand, and are only loaded.
With few, storing them would take longer than the arithmetic, so each quad is read straight into registers.
"""

from collections.abc import Callable
from typing import NamedTuple

from tokenloom_kernels.cpu.blocks.activations import GROUP_WORDS, START
from tokenloom_kernels.cpu.blocks.codes import read_quad
from tokenloom_kernels.cpu.blocks.dots import add_group, add_quad
from tokenloom_kernels.cpu.blocks.expanding import LEVELS, OFFSETS, SCALES, prefetch_for
from tokenloom_kernels.cpu.blocks.recipe import (
    FINE_GROUP,
    LOOKED_UP,
    NIBBLES,
    TWO_PLANES,
    WHOLE_BYTES,
    Recipe,
)
from tokenloom_kernels.cpu.forms import FORM, TILE_ROWS
from tokenloom_kernels.cpu.matmul import PANEL
from tokenloom_kernels.cpu.memory import Pointer, inlined, kernel, named_for
from tokenloom_kernels.cpu.tile import fill_tile, load_tile

QUADS = FINE_GROUP // 4


class Work(NamedTuple):
    """What one tile does with one chunk."""

    quads: Pointer  # of its first row of x
    numbers: Pointer  # of that row's first group
    x_stride: int
    totals: Pointer  # [rows, PANEL]
    chunk: Pointer
    scratch: Pointer
    groups: int
    ahead: Pointer  # it prefetches from here
    pace: int  # and moves on by so many bytes for each 64 weights


def tile_product(rows: int, signed: bool, direct: bool) -> Callable[..., None]:
    columns = FORM.tile_columns(rows, PANEL)

    @kernel
    @named_for(rows, signed, direct)
    def product(recipe: Recipe, work: Work) -> None:
        x, stride, ahead = work.quads, work.x_stride, work.ahead
        groups, quads = work.groups, recipe.group // 4
        for column in range(0, PANEL, columns):
            codes, levels, out = (
                work.chunk + 4 * column,
                work.scratch + (LEVELS + column),
                work.totals + column,
            )
            for group in range(groups):
                numbers, start, end = work.numbers + group * GROUP_WORDS, group * quads, (group + 1) * quads
                sums = fill_tile(numbers + START, stride, rows, columns)
                if not direct:
                    for first in range(start, end, QUADS):
                        ahead = prefetch_for(columns, ahead, QUADS * work.pace)
                        for step in range(QUADS):
                            w = load_tile(levels + (first + step) * PANEL, 0, 1, columns)
                            sums = add_quad(sums, x + (first + step), stride, w, signed)
                elif recipe.reading == NIBBLES:  # each way has its own loop, so that no quad has to choose
                    for quad in range(start, end):
                        ahead = prefetch_for(columns, ahead, work.pace)
                        w = read_quad(recipe, codes, quad, columns, NIBBLES, signed)
                        sums = add_quad(sums, x + quad, stride, w, signed)
                elif recipe.reading == LOOKED_UP:
                    for quad in range(start, end):
                        ahead = prefetch_for(columns, ahead, work.pace)
                        w = read_quad(recipe, codes, quad, columns, LOOKED_UP, signed)
                        sums = add_quad(sums, x + quad, stride, w, signed)
                elif recipe.reading == TWO_PLANES:
                    for quad in range(start, end):
                        ahead = prefetch_for(columns, ahead, work.pace)
                        w = read_quad(recipe, codes, quad, columns, TWO_PLANES, signed)
                        sums = add_quad(sums, x + quad, stride, w, signed)
                else:
                    for quad in range(start, end):
                        ahead = prefetch_for(columns, ahead, work.pace)
                        w = read_quad(recipe, codes, quad, columns, WHOLE_BYTES, signed)
                        sums = add_quad(sums, x + quad, stride, w, signed)
                scales = work.scratch + (SCALES + (group >> recipe.halved) * PANEL + column)
                if recipe.has_minimums:
                    offsets = scales + (OFFSETS - SCALES)
                    add_group(out, PANEL, sums, numbers, stride, scales, offsets, signed)
                else:
                    add_group(out, PANEL, sums, numbers, stride, scales, None, signed)

    return product


def any_height(signed: bool, direct: bool) -> Callable[..., None]:
    product_1, product_2, product_3, product_4, product_5, product_6 = (
        tile_product(rows, signed, direct) for rows in range(1, TILE_ROWS + 1)
    )

    @inlined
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
