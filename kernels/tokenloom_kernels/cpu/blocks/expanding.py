"""Turns a chunk of a panel, in any block format, into the one form that the tiles read.

That form is a byte for each weight, and an fp32 scale and offset for each group. It lies in a thread's
scratch memory, and is small enough to stay in the first-level cache until every row has used it.
"""

import numpy as np

from tokenloom_kernels.cpu.blocks.dots import CENTRED_GROUP, sum_of_levels
from tokenloom_kernels.cpu.blocks.lanes import (
    add_to_bytes,
    load_codes,
    load_powers,
    load_signed_bytes,
    load_table,
    look_up,
    with_high_bits,
)
from tokenloom_kernels.cpu.blocks.layout import (
    CHUNK,
    GROUP_PLACES,
    HIGH_AT,
    HIGH_SHIFT,
    LOW_AT,
    LOW_SHIFT,
    MINIMUM_AT,
    SCALE_AT,
    SUBMINIMUM_AT,
    SUBSCALE_AT,
    TABLE,
    Recipe,
)
from tokenloom_kernels.cpu.matmul import PANEL
from tokenloom_kernels.cpu.memory import Pointer, kernel, pointer, prefetch
from tokenloom_kernels.cpu.vector import LANES, load, store

# A thread's scratch memory, in 32-bit words.
LEVELS = 0  # [quads, PANEL]
SCALES = LEVELS + CHUNK // 4 * PANEL  # [groups, PANEL]
OFFSETS = SCALES + CHUNK // 16 * PANEL  # [groups, PANEL]


@kernel
def expand_codes(recipe: Recipe, chunk: Pointer, inputs: int, scratch: Pointer, ahead: Pointer, pace: int) -> None:
    """Meanwhile it prefetches from `ahead`, `pace` bytes a quad."""
    table = load_table(recipe.places + TABLE)
    for quad in range(inputs // 4):
        places, out = recipe.places + 4 * quad, scratch + (LEVELS + quad * PANEL)
        low, low_shift = chunk + places[LOW_AT], places[LOW_SHIFT]
        prefetch(ahead + quad * pace)
        prefetch(ahead + (quad * pace + (pace >> 1)))
        if recipe.has_table:
            for at in range(0, PANEL, LANES):
                store(out + at, look_up(table, load_codes(low + 4 * at, low_shift, recipe.low_mask)))
        elif recipe.high_mask:
            high, high_shift = chunk + places[HIGH_AT], places[HIGH_SHIFT]
            for at in range(0, PANEL, LANES):
                codes = with_high_bits(
                    load_codes(low + 4 * at, low_shift, recipe.low_mask),
                    load_codes(high + 4 * at, high_shift, recipe.high_mask),
                )
                store(out + at, add_to_bytes(codes, recipe.shift))
        else:
            for at in range(0, PANEL, LANES):
                store(out + at, add_to_bytes(load_codes(low + 4 * at, low_shift, recipe.low_mask), recipe.shift))


@kernel
def expand_scales(recipe: Recipe, chunk: Pointer, groups: int, scratch: Pointer) -> None:
    """A weight is then scale * (level - middle) + offset. Offsets are left alone if there are no minimums."""
    for group in range(groups):
        places = recipe.places + (GROUP_PLACES + 4 * group)
        scales, subscales = chunk + places[SCALE_AT], chunk + places[SUBSCALE_AT]
        minimums, subminimums = chunk + places[MINIMUM_AT], chunk + places[SUBMINIMUM_AT]
        for at in range(0, PANEL, LANES):
            scale = load_powers(scales + at) if recipe.exponents else load(pointer(scales, np.int16(0)) + at)
            scale = scale * recipe.unit
            if recipe.nested:
                scale = scale * load_signed_bytes(subscales + at)
            store(scratch + (SCALES + group * PANEL + at), scale)
            if recipe.has_minimums:
                minimum = load(pointer(minimums, np.int16(0)) + at)
                if recipe.nested:
                    minimum = minimum * load_signed_bytes(subminimums + at)
                store(scratch + (OFFSETS + group * PANEL + at), scale * recipe.middle - minimum)


@kernel
def sum_weights(recipe: Recipe, scratch: Pointer, groups: int) -> None:
    """Makes each group's offset the sum of its weights, which is what the centre of a group of x multiplies."""
    for group in range(groups):
        levels = scratch + (LEVELS + group * CENTRED_GROUP // 4 * PANEL)
        for at in range(0, PANEL, LANES):
            total = sum_of_levels(levels + at, PANEL, recipe.signed, recipe.zero)
            here = group * PANEL + at
            store(scratch + (OFFSETS + here), total * load(scratch + (SCALES + here)))


@kernel
def pick_row(recipe: Recipe, scratch: Pointer, column: int, inputs: int, out: Pointer) -> None:
    """One output's weights, from an expanded chunk."""
    levels = pointer(scratch + LEVELS, np.uint8(0))
    for at in range(inputs):
        byte, group = levels[4 * (at // 4 * PANEL + column) + at % 4], at // recipe.group * PANEL + column
        out[at] = np.int8(byte - recipe.zero) * scratch[SCALES + group]
        if recipe.has_minimums:
            out[at] += scratch[OFFSETS + group]
