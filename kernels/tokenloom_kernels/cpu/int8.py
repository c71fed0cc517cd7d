"""y = x W^T + b in 8-bit integers: half the bytes of bf16, and with VNNI twice the products a cycle.

A few activations are a hundred times the rest, and would leave the rest of their group no precision. So
each group of x and of W is first turned by the same Hadamard rotation, which spreads an outlier over the
whole group and leaves every dot product as it was.

Layout: four inputs share a 32-bit lane. W is [strips, groups, W_WORDS, STRIP]: the lanes, as unsigned bytes
128 too high, then a scale. A row of x is [groups, X_WORDS]: the lanes, a scale, and what undoes the 128.
Order of sums: a group's is exact. Then the bias and the groups, from first to last, in fp32.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels import int8
from tokenloom_kernels.cpu.forms import FORM
from tokenloom_kernels.cpu.instruction import Floats, Ints
from tokenloom_kernels.cpu.matmul import PANEL, by_panels, padded_bias, prefetch_step
from tokenloom_kernels.cpu.memory import Arena, Pointer, kernel, named_for, pointer, round_up
from tokenloom_kernels.cpu.tile import STRIP, add_outer, add_scaled, fill_tile, load_tile, store_tile
from tokenloom_kernels.cpu.vector import (
    LANES,
    hadamard,
    load,
    max_lane,
    maximum,
    splat,
    store,
    store_bytes,
    sum_lanes,
)
from tokenloom_kernels.formats import INT8
from tokenloom_kernels.int8 import GROUP
from tokenloom_kernels.operands import Matrix

QUADS = GROUP // 4
W_WORDS, X_WORDS = QUADS + 1, QUADS + 2
X_LEVELS = FORM.int8_levels
ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, which is left in the low bits
ROTATION = reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * (GROUP.bit_length() - 1))


def pack(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, arena: Arena) -> Matrix:
    """The scales and the bias are fp32, whatever the model's `dtype`."""
    outputs, inputs = weight.shape
    shape = (round_up(outputs, PANEL) // STRIP, round_up(inputs, GROUP) // GROUP, W_WORDS, STRIP)
    data = arena.take(4 * int(np.prod(shape))).view(torch.int32).view(shape)
    for start in range(0, outputs, 16 * PANEL):
        slab = weight[start : start + 16 * PANEL]
        slab = torch.nn.functional.pad(slab, (0, 0, 0, -len(slab) % PANEL))
        numbers, scales = int8.quantise(int8.in_groups(slab) @ ROTATION / GROUP)
        words = torch.cat([(numbers ^ -128).view(torch.int32), scales.view(torch.int32)], dim=2)
        strips = words.unflatten(0, (-1, STRIP)).permute(0, 2, 3, 1)
        data[start // STRIP :][: len(strips)] = strips
    return Matrix(INT8, data, padded_bias(bias, outputs), outputs, inputs)


def unpack(matrix: Matrix) -> Tensor:
    words = matrix.data.permute(0, 3, 1, 2).flatten(0, 1)[: matrix.outputs]
    numbers, scales = words[..., :QUADS].contiguous().view(torch.int8) ^ -128, words[..., QUADS:]
    return int8.restored(numbers.float() @ ROTATION, scales.view(torch.float32), matrix.inputs)


@kernel
def rotate(source: Pointer, out: Pointer) -> None:
    """One group times ROTATION, as butterflies: within each vector, and then between them."""
    for at in range(0, GROUP, LANES):
        store(out + at, hadamard(load(source + at)))
    span = LANES
    while span < GROUP:
        for at in range(0, GROUP, LANES):
            if not at & span:
                first, second = load(out + at), load(out + (at + span))
                store(out + at, first + second)
                store(out + (at + span), first - second)
        span *= 2


class Quantise(NamedTuple):
    x: Floats
    x_stride: int
    groups: int
    out: Floats
    out_stride: int


@kernel
def quantise_row(op: Quantise, row: int, scratch: Pointer) -> None:
    for group in range(op.groups):
        rotate(op.x + (row * op.x_stride + group * GROUP), scratch)
        out, peaks, total = op.out + (row * op.out_stride + group * X_WORDS), splat(1e-20), splat(0.0)
        for at in range(0, GROUP, LANES):
            peaks = maximum(peaks, maximum(load(scratch + at), 0.0 - load(scratch + at)))
        peak = max_lane(peaks)  # a NaN reaches every lane by the rotation, and so the scale
        for at in range(0, GROUP, LANES):
            shifted = load(scratch + at) * (X_LEVELS / peak) + ROUNDER
            store_bytes(out + at // 4, shifted)
            total = total + (shifted - ROUNDER)
        out[QUADS] = peak / X_LEVELS
        pointer(out, np.int32(0))[QUADS + 1] = np.int32(-128 * sum_lanes(total))


class Int8Linear(NamedTuple):
    x: Ints
    x_stride: int
    weights: Ints
    steps: int  # words in a strip's column
    panels: int
    bias: Floats
    out: Floats
    out_stride: int
    threads: int


def panel_product(rows: int) -> Callable[..., None]:
    columns = FORM.tile_columns(rows, PANEL)

    @kernel
    @named_for(rows)
    def product(op: Int8Linear, row: int, panel: int, ahead: Pointer, pace: int) -> None:
        strip_size = op.steps * STRIP
        for column in range(0, PANEL, columns):
            output = panel * PANEL + column
            x, w, next_w = op.x + row * op.x_stride, op.weights + output * op.steps, ahead + column * op.steps
            out = op.out + (row * op.out_stride + output)
            store_tile(out, op.out_stride, load_tile(op.bias + output, 0, rows, columns))
            for _ in range(op.steps // W_WORDS):
                counts = fill_tile(x + (QUADS + 1), op.x_stride, rows, columns)
                for step in range(QUADS):
                    prefetch_step(next_w + step * pace, columns, strip_size)
                    counts = add_outer(counts, x + step, op.x_stride, w + step * STRIP, strip_size)
                prefetch_step(next_w + QUADS * pace, columns, strip_size)
                add_scaled(out, op.out_stride, counts, x + QUADS, op.x_stride, w + QUADS * STRIP, strip_size)
                x, w, next_w = x + X_WORDS, w + W_WORDS * STRIP, next_w + W_WORDS * pace

    return product


int8_linear = by_panels(panel_product)


class Int8Embed(NamedTuple):
    table: Ints
    groups: int
    ids: Ints
    out: Floats
    out_stride: int


@kernel
def int8_embed(op: Int8Embed, row: int, scratch: Pointer) -> None:
    strip, column = divmod(np.int64(op.ids[row]), STRIP)
    for group in range(op.groups):
        words = op.table + ((strip * op.groups + group) * W_WORDS * STRIP + column)
        scale = pointer(words, np.float32(0))[QUADS * STRIP]
        for at in range(GROUP):
            scratch[at] = ((words[at // 4 * STRIP] >> at % 4 * 8 & 255) - 128) * scale
        rotate(scratch, op.out + (row * op.out_stride + group * GROUP))
