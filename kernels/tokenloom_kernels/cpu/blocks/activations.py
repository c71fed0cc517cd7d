"""Rounds a row of x to signed bytes, with a scale for each small group.

One large activation leaves the others of its group few steps, and that is nearly all of this product's error.
So the groups are finer than llama.cpp's. It has 256 for nested formats, where these have the format's own 16
or 32. It has 32 for plain formats, where these have 16.

Layout: a row is its bytes, and then three numbers for each group. They are its scale, the sum of its rounded
activations, which the weights' offset multiplies, and what its sums of products start from.
"""

import numpy as np

from tokenloom_kernels.cpu.blocks.dots import X_LEVELS, start_of_sums
from tokenloom_kernels.cpu.blocks.recipe import Recipe
from tokenloom_kernels.cpu.int8 import ROUNDER
from tokenloom_kernels.cpu.memory import Pointer, kernel, pointer
from tokenloom_kernels.cpu.vector import LANES, load, max_lane, maximum, splat, store_bytes, sum_pairs

SCALE, TOTAL, START, GROUP_WORDS = range(4)


def row_words(inputs: int, group: int) -> int:
    return inputs // 4 + inputs // group * GROUP_WORDS


@kernel
def round_row(recipe: Recipe, x: Pointer, inputs: int, out: Pointer) -> None:
    """It takes two passes, so that no group waits for its own division."""
    groups, numbers = inputs // recipe.group, out + inputs // 4
    for group in range(groups):
        peaks = splat(1e-20)
        for at in range(group * recipe.group, (group + 1) * recipe.group, LANES):
            peaks = maximum(peaks, maximum(load(x + at), 0.0 - load(x + at)))
        numbers[group * GROUP_WORDS + SCALE] = max_lane(peaks) * np.float32(1 / X_LEVELS)
    for group in range(groups):
        own = numbers + group * GROUP_WORDS
        total, steps = splat(0.0), np.float32(1) / own[SCALE]
        for at in range(group * recipe.group, (group + 1) * recipe.group, LANES):
            shifted = load(x + at) * steps + ROUNDER
            store_bytes(out + at // 4, shifted)
            total = total + (shifted - ROUNDER)
        first_pairs, second_pairs = sum_pairs(total)
        own[TOTAL] = own[SCALE] * (first_pairs + second_pairs)
        own[SCALE] += np.float32(0) * own[TOTAL]  # so that a NaN reaches the result
        pointer(own, np.int32(0))[START] = start_of_sums(
            recipe.zero, np.int64(first_pairs), np.int64(second_pairs)
        )
