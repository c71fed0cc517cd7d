"""Rounds a row of x to signed bytes, with a scale for each of the matrix's groups.

A group with one large activation leaves the others few steps, and that is most of this product's error. So
where it can, a group is centred: its 255 steps run from its least to its greatest, which nearly halves them
beside a lone outlier. The centre then multiplies the sum of the group's weights. A format with minimums needs
that second term for itself, to multiply each minimum by the sum of the group's activations.

Layout: a row is its bytes, and then for each group its scale, its offset, and where its sums start.
"""

import numpy as np

from tokenloom_kernels.cpu.blocks.dots import IN_HALVES, X_LEVELS
from tokenloom_kernels.cpu.blocks.layout import Recipe
from tokenloom_kernels.cpu.int8 import ROUNDER
from tokenloom_kernels.cpu.memory import Pointer, kernel, pointer
from tokenloom_kernels.cpu.vector import LANES, load, max_lane, maximum, splat, store_bytes, sum_lanes, sum_pairs

SCALE, OFFSET, START, GROUP_WORDS = range(4)


def row_words(inputs: int, group: int) -> int:
    return inputs // 4 + inputs // group * GROUP_WORDS


@kernel
def start_of_sums(recipe: Recipe, first_pairs: int, second_pairs: int) -> np.int32:
    """What undoes the `zero` in the weights' bytes, given the sums of each quad's first and second pair."""
    if IN_HALVES:
        return np.int32((-recipe.zero * first_pairs & 0xFFFF) | -recipe.zero * second_pairs << 16)
    return np.int32(-recipe.zero * (first_pairs + second_pairs))


@kernel
def round_row(recipe: Recipe, x: Pointer, inputs: int, out: Pointer) -> None:
    rounder, levels = np.float32(ROUNDER), np.float32(X_LEVELS)
    for group in range(inputs // recipe.group):
        start, end = group * recipe.group, (group + 1) * recipe.group
        above = below = splat(1e-20)  # how far the group reaches on each side of zero
        for at in range(start, end, LANES):
            above, below = maximum(above, load(x + at)), maximum(below, 0.0 - load(x + at))
        if recipe.centres_x:
            top = max_lane(above)
            scale = (top + max_lane(below)) * np.float32(0.5 / X_LEVELS)
            centre = top / scale + rounder - rounder - levels  # whole steps, so that zero stays zero
        else:
            scale, centre = max_lane(maximum(above, below)) * np.float32(1 / X_LEVELS), np.float32(0)
        total, steps = splat(0.0), np.float32(1) / scale
        for at in range(start, end, LANES):
            shifted = maximum(rounder - levels, load(x + at) * steps + (rounder - centre))
            store_bytes(out + at // 4, shifted)
            total = total + (shifted - rounder)
        first_pairs, second_pairs = sum_pairs(total)
        numbers, whole = out + (inputs // 4 + group * GROUP_WORDS), first_pairs + second_pairs
        numbers[SCALE] = scale + np.float32(0) * whole  # so a NaN reaches the result
        numbers[OFFSET] = scale * (centre if recipe.centres_x else whole)
        pointer(numbers, np.int32(0))[START] = start_of_sums(recipe, np.int64(first_pairs), np.int64(second_pairs))
