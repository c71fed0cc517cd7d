"""y = x W^T + b for every block format, in one kernel.

x is rounded to bytes (`activations.py`). A task then takes a panel of W (`layout.py`) a chunk at a time. It
follows the format's recipe (`recipe.py`) to turn codes into bytes (`codes.py`, `expanding.py`), and runs tiles
of rows over them (`tiles.py`, `dots.py`). So the tiles know no format, and unpacking is paid once however many
rows there are.

Tile: up to TILE_ROWS rows by a strip, or by several strips when there are few rows.
Order of sums: a group's is exact. Then, in fp32, the bias and the groups from first to last, each with its
offset straight after it.
"""

from typing import NamedTuple

import numpy as np

from tokenloom_kernels.cpu.blocks.activations import GROUP_WORDS
from tokenloom_kernels.cpu.blocks.expanding import expand_codes, expand_scales
from tokenloom_kernels.cpu.blocks.recipe import CHUNK, Recipe
from tokenloom_kernels.cpu.blocks.tiles import DIRECT_ROWS, Work, multiply_direct, multiply_expanded
from tokenloom_kernels.cpu.forms import TILE_ROWS
from tokenloom_kernels.cpu.instruction import Bytes, Floats, Ints, Words
from tokenloom_kernels.cpu.matmul import PANEL, TASK_ROWS
from tokenloom_kernels.cpu.memory import CACHE_LINE, Pointer, kernel, pointer
from tokenloom_kernels.cpu.vector import LANES, load, store

STEPS = CHUNK * PANEL // CACHE_LINE  # of prefetching, in one pass over a chunk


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


@kernel
def linear(op: BlockLinear, recipe: Recipe, rows: int, task: int, scratch: Pointer) -> None:
    band, panel = divmod(task, op.panels)
    bands, all_tiles = (rows + TASK_ROWS - 1) // TASK_ROWS, (rows + TILE_ROWS - 1) // TILE_ROWS
    first, last = all_tiles * band // bands, all_tiles * (band + 1) // bands
    height, taller = divmod(rows, all_tiles)  # rows are shared out evenly, so the first tiles may have one more
    out = op.out + panel * PANEL
    for row in range(first * height + min(first, taller), last * height + min(last, taller)):
        for at in range(0, PANEL, LANES):
            store(out + (row * op.out_stride + at), load(op.bias + (panel * PANEL + at)))

    panel_bytes, chunk_bytes = op.inputs // recipe.block * recipe.block_bytes, CHUNK // recipe.block * recipe.block_bytes
    direct = rows <= recipe.t0
    # So that memory is never idle, the expansion and each tile prefetch a share of a later chunk.
    scale_steps = CHUNK // (recipe.group << recipe.halved) * PANEL // LANES
    scale_pace = recipe.t3 * LANES // 16
    pace = (chunk_bytes - scale_pace * scale_steps + STEPS - 1) // STEPS
    early_pace = 0 if direct else pace * recipe.t2 // (recipe.t2 + 4 * rows)
    late_pace = (pace - early_pace + last - first - 1) // (last - first)
    if not direct:
        late_pace = min(late_pace, 16)
        early_pace = max(early_pace, pace - late_pace * (last - first))
    chunk, x, numbers = op.weights + panel * panel_bytes, op.x, pointer(op.x, np.float32(0)) + op.inputs // 4
    chunk_words = CHUNK // recipe.group * GROUP_WORDS
    for start in range(0, op.inputs, CHUNK):
        inputs, ahead = min(CHUNK, op.inputs - start), chunk + recipe.t1 * chunk_bytes
        if start + recipe.t1 * CHUNK >= op.inputs:  # on to the panel that this thread should get next
            ahead = ahead + (op.threads - 1) * panel_bytes
        expand_scales(recipe, chunk, inputs, scratch, ahead, scale_pace)
        ahead = ahead + scale_pace * scale_steps
        if not direct:
            expand_codes(recipe, chunk, inputs, scratch, ahead, early_pace)
        ahead = ahead + early_pace * STEPS
        for tile in range(first, last):
            row = tile * height + min(tile, taller)
            x_at, out_at = row * op.x_stride, row * op.out_stride
            work = Work(x + x_at, numbers + x_at, op.x_stride, out + out_at, op.out_stride, chunk, scratch, inputs, ahead, late_pace)
            if direct:
                multiply_direct(recipe, work, height + (tile < taller))
            else:
                multiply_expanded(recipe, work, height + (tile < taller))
            ahead = ahead + late_pace * STEPS
        chunk, x, numbers = chunk + chunk_bytes, x + CHUNK // 4, numbers + chunk_words
