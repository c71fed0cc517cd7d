"""y = x W^T + b for every block format, in one kernel.

x is rounded to bytes (`activations.py`). A task then takes a span of neighbouring panels of W (`layout.py`),
a chunk at a time. It follows the format's recipe (`recipe.py`) to turn codes into bytes (`codes.py`,
`expanding.py`), and runs tiles of rows over them (`tiles.py`, `dots.py`). So no tile is written for a format,
and with many rows the unpacking is paid only once.

Tile: up to TILE_ROWS rows by a strip, or by several strips when there are few rows.
Order of sums: a group's is exact. Then, in fp32, the bias and the groups from first to last, each with its
offset straight after it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenloom_kernels.cpu.blocks.activations import GROUP_WORDS
from tokenloom_kernels.cpu.blocks.expanding import TOTALS, expand_scales, expansion
from tokenloom_kernels.cpu.blocks.recipe import CHUNK, Recipe
from tokenloom_kernels.cpu.blocks.tiles import QUADS, Work, any_height
from tokenloom_kernels.cpu.forms import TILE_ROWS
from tokenloom_kernels.cpu.instruction import Bytes, Floats, Ints, Words
from tokenloom_kernels.cpu.matmul import PANEL, TASK_ROWS
from tokenloom_kernels.cpu.memory import CACHE_LINE, Pointer, inlined, kernel, pointer
from tokenloom_kernels.cpu.vector import LANES, load, store

STEPS = CHUNK * PANEL // CACHE_LINE  # of prefetching, in one pass over a chunk
LOOKAHEAD = 2  # chunks
SCALE_PACE = 3 * LANES  # bytes prefetched for each vector of scales
EXPANDING_ROWS = 5  # expanding a chunk takes about as long as multiplying so many rows by it


class BlockLinear(NamedTuple):
    kernel: int
    spans: int
    span_edges: Ints
    x: Ints
    x_stride: int
    weights: Bytes
    inputs: int
    bias: Floats
    out: Floats
    out_stride: int
    threads: int
    recipe: Words


def span_edges(panels: int, threads: int) -> list[int]:
    """The first panel of each span, and then the end of the last.

    One row gets through a panel in microseconds, so claiming each as a task would take a share of the time.
    The spans are long at first, and halve after each thread has had one, so that all threads end together.
    """
    edges = [0]
    while left := panels - edges[-1]:
        length = max(left // (2 * threads), 1)
        edges += [edges[-1] + length * count for count in range(1, min(threads, left) + 1)]
    return edges


class Paces(NamedTuple):
    """Bytes prefetched in each step of two stages. With the stage for the scales, they fetch one chunk."""

    codes: int
    tiles: int
    scale_steps: int


@kernel
def paces_for(recipe: Recipe, chunk_bytes: int, rows: int, tiles: int) -> Paces:
    """Each stage's share follows the time that it takes, so that memory is never idle."""
    scale_steps = CHUNK // (recipe.group << recipe.halved) * PANEL // LANES
    pace = (chunk_bytes - SCALE_PACE * scale_steps + STEPS - 1) // STEPS
    tile_pace = pace
    if rows > TILE_ROWS:
        tile_pace = (pace * rows // (rows + EXPANDING_ROWS) + tiles - 1) // tiles
        tile_pace = min(tile_pace, CACHE_LINE // QUADS)  # such a tile prefetches once for every few quads
    return Paces(max(pace - tile_pace * tiles, 0), tile_pace, scale_steps)


@inlined
def copy_rows(source: Pointer, source_stride: int, target: Pointer, target_stride: int, rows: int) -> None:
    for row in range(rows):
        for at in range(0, PANEL, LANES):
            store(target + (row * target_stride + at), load(source + (row * source_stride + at)))


def linear_for(signed: bool) -> Callable[..., None]:
    expand_codes = expansion(signed)
    multiply_direct, multiply_expanded = any_height(signed, direct=True), any_height(signed, direct=False)

    @inlined
    def multiply_panel(
        op: BlockLinear, recipe: Recipe, rows: int, band: int, panel: int, next_panel: int, scratch: Pointer
    ) -> None:
        bands, all_tiles = (rows + TASK_ROWS - 1) // TASK_ROWS, (rows + TILE_ROWS - 1) // TILE_ROWS
        first, last = all_tiles * band // bands, all_tiles * (band + 1) // bands
        height, taller = divmod(rows, all_tiles)  # rows are shared evenly: the first few tiles have one more
        top, bottom = first * height + min(first, taller), last * height + min(last, taller)
        # Totals grow in scratch memory. In `out` they would lie beside those of another thread's panel, and
        # the two cores' prefetchers would keep taking each other's cache lines.
        totals = scratch + TOTALS
        copy_rows(op.bias + panel * PANEL, 0, totals, PANEL, bottom - top)

        panel_bytes = op.inputs // recipe.block * recipe.block_bytes
        chunk_bytes, chunk_words = (
            CHUNK // recipe.block * recipe.block_bytes,
            CHUNK // recipe.group * GROUP_WORDS,
        )
        paces = paces_for(recipe, chunk_bytes, rows, last - first)
        chunk, x = op.weights + panel * panel_bytes, op.x
        numbers = pointer(op.x, np.float32(0)) + op.inputs // 4
        for start in range(0, op.inputs, CHUNK):
            inputs, ahead = min(CHUNK, op.inputs - start), chunk + LOOKAHEAD * chunk_bytes
            if start + LOOKAHEAD * CHUNK >= op.inputs:
                ahead = ahead + (next_panel - panel - 1) * panel_bytes
            groups = inputs // recipe.group
            expand_scales(recipe, chunk, inputs, scratch, ahead, np.int64(SCALE_PACE))
            ahead = ahead + SCALE_PACE * paces.scale_steps
            if all_tiles > 1:
                expand_codes(recipe, chunk, inputs, scratch, ahead, paces.codes)
                ahead = ahead + paces.codes * STEPS
            for tile in range(first, last):
                row = tile * height + min(tile, taller)
                work = Work(
                    quads=x + row * op.x_stride,
                    numbers=numbers + row * op.x_stride,
                    x_stride=op.x_stride,
                    totals=totals + (row - top) * PANEL,
                    chunk=chunk,
                    scratch=scratch,
                    groups=groups,
                    ahead=ahead + (tile - first) * paces.tiles * STEPS,
                    pace=paces.tiles,
                )
                if all_tiles > 1:
                    multiply_expanded(recipe, work, height + (tile < taller))
                else:
                    multiply_direct(recipe, work, rows)
            chunk, x, numbers = chunk + chunk_bytes, x + CHUNK // 4, numbers + chunk_words
        copy_rows(totals, PANEL, op.out + (top * op.out_stride + panel * PANEL), op.out_stride, bottom - top)

    @inlined
    def linear(op: BlockLinear, recipe: Recipe, rows: int, task: int, scratch: Pointer) -> None:
        band, span = divmod(task, op.spans)
        first, end = np.int64(op.span_edges[span]), np.int64(op.span_edges[span + 1])
        likely_next = np.int64(op.span_edges[min(span + op.threads, op.spans)])  # for this thread
        for panel in range(first, end):
            multiply_panel(
                op, recipe, rows, band, panel, panel + 1 if panel + 1 < end else likely_next, scratch
            )

    return linear
