"""Expands a chunk of a panel, in any block format, into one plain form in a thread's scratch memory.

That form is a byte for each weight, and an fp32 scale and offset for each group, such that

    weight = scale * (byte - zero) + offset

It is small enough to stay in the first-level cache until every row has used it.
"""

from collections.abc import Callable

import numpy as np

from tokenloom_kernels.block_formats import PLAIN_BLOCK
from tokenloom_kernels.cpu.blocks.codes import read_quad
from tokenloom_kernels.cpu.blocks.recipe import (
    CHUNK,
    FINE_GROUP,
    LOOKED_UP,
    NIBBLES,
    TWO_PLANES,
    WHOLE_BYTES,
    Recipe,
)
from tokenloom_kernels.cpu.matmul import PANEL, TASK_ROWS
from tokenloom_kernels.cpu.memory import CACHE_LINE, Pointer, kernel, named_for, pointer, prefetch
from tokenloom_kernels.cpu.scratch import FREE
from tokenloom_kernels.cpu.tile import store_tile
from tokenloom_kernels.cpu.vector import LANES, Vector, fma, load, load_bytes, power_of_two, store

# A thread's scratch memory, in 32-bit words.
LEVELS = 0  # [quads, PANEL]
SCALES = LEVELS + CHUNK // 4 * PANEL  # [groups, PANEL]
OFFSETS = SCALES + CHUNK // FINE_GROUP * PANEL  # [groups, PANEL]
TOTALS = OFFSETS + CHUNK // FINE_GROUP * PANEL  # [rows, PANEL]: the product so far
assert TOTALS + TASK_ROWS * PANEL <= FREE

LANES_A_LINE = CACHE_LINE // 4


@kernel
def prefetch_for(columns: int, ahead: Pointer, pace: int) -> Pointer:
    """Prefetches once for each cache line that a quad's levels fill, moving on by `pace` bytes each time."""
    for _ in range(0, columns, LANES_A_LINE):
        prefetch(ahead)
        ahead = ahead + pace
    return ahead


def expansion(signed: bool) -> Callable[..., None]:
    @kernel
    @named_for(signed)
    def expand_codes(
        recipe: Recipe, chunk: Pointer, inputs: int, scratch: Pointer, ahead: Pointer, pace: int
    ) -> None:
        for quad in range(inputs // 4):
            ahead, out = prefetch_for(PANEL, ahead, pace), scratch + (LEVELS + quad * PANEL)
            if recipe.reading == NIBBLES:
                store_tile(out, 0, read_quad(recipe, chunk, quad, PANEL, NIBBLES, signed))
            elif recipe.reading == LOOKED_UP:
                store_tile(out, 0, read_quad(recipe, chunk, quad, PANEL, LOOKED_UP, signed))
            elif recipe.reading == TWO_PLANES:
                store_tile(out, 0, read_quad(recipe, chunk, quad, PANEL, TWO_PLANES, signed))
            else:
                store_tile(out, 0, read_quad(recipe, chunk, quad, PANEL, WHOLE_BYTES, signed))

    return expand_codes


@kernel
def load_halves(field: Pointer, at: int) -> Vector:
    return load(pointer(field, np.int16(0)) + at)


@kernel
def expand_nested_scales(recipe: Recipe, block: Pointer, scratch: Pointer, ahead: Pointer, pace: int) -> None:
    signed = pointer(block, np.int8(0))
    subscales, subminimums = signed + recipe.subscales_at, signed + recipe.subminimums_at
    count = CHUNK // recipe.group * PANEL
    for column in range(0, PANEL, LANES):
        block_scale = load_halves(block + recipe.scales_at, column) * recipe.unit
        if recipe.has_minimums:
            block_offset = 0.0 - load_halves(block + recipe.minimums_at, column)
            for at in range(column, count, PANEL):
                ahead = prefetch_for(LANES, ahead, pace)
                scale, offset = (
                    block_scale * load_bytes(subscales + at),
                    block_offset * load_bytes(subminimums + at),
                )
                store(scratch + (SCALES + at), scale)
                store(scratch + (OFFSETS + at), fma(scale, recipe.middle, offset))
        else:
            for at in range(column, count, PANEL):
                ahead = prefetch_for(LANES, ahead, pace)
                store(scratch + (SCALES + at), block_scale * load_bytes(subscales + at))


@kernel
def expand_plain_scales(
    recipe: Recipe, block: Pointer, out: Pointer, count: int, ahead: Pointer, pace: int
) -> Pointer:
    scales, minimums = block + recipe.scales_at, block + recipe.minimums_at
    for at in range(0, count, LANES):
        ahead = prefetch_for(LANES, ahead, pace)
        if recipe.exponents:
            scale = power_of_two(load_bytes(scales + at) + 2.0**23) * recipe.unit
        else:
            scale = load_halves(scales, at) * recipe.unit
        store(out + (SCALES + at), scale)
        if recipe.has_minimums:
            store(out + (OFFSETS + at), fma(scale, recipe.middle, 0.0 - load_halves(minimums, at)))
    return ahead


@kernel
def expand_scales(
    recipe: Recipe, chunk: Pointer, inputs: int, scratch: Pointer, ahead: Pointer, pace: int
) -> None:
    """A format without minimums has no offsets either."""
    if recipe.nested:
        expand_nested_scales(recipe, chunk, scratch, ahead, pace)
    else:
        count = PANEL if recipe.halved else 2 * PANEL
        for block in range(inputs // PLAIN_BLOCK):
            ahead = expand_plain_scales(
                recipe, chunk + block * recipe.block_bytes, scratch + block * count, count, ahead, pace
            )


@kernel
def pick_row(recipe: Recipe, scratch: Pointer, column: int, inputs: int, out: Pointer) -> None:
    """One output's weights, from an expanded chunk."""
    levels, group = pointer(scratch + LEVELS, np.uint8(0)), recipe.group << recipe.halved
    for start in range(0, inputs, group):
        at = start // group * PANEL + column
        scale, offset = scratch[SCALES + at], scratch[OFFSETS + at] if recipe.has_minimums else np.float32(0)
        for input in range(start, start + group):
            byte = levels[4 * (input // 4 * PANEL + column) + input % 4]
            out[input] = np.int8(byte - recipe.zero) * scale + offset
